#!/usr/bin/env bash
# Installs the Debian packages that are missing for some of: build, test, lint, fuzz, bench.
set -euo pipefail

declare -A packages=(
  [build]="g++ make cmake ninja-build pkg-config liburing-dev libaio-dev libxxhash-dev libfmt-dev
           nlohmann-json3-dev libcli11-dev libopenblas-dev libgtest-dev libgmock-dev
           librapidcheck-dev libbenchmark-dev libopenmpi-dev openmpi-bin"
  [test]="bindfs e2fsprogs ccache git python3 python3-dev python3-venv"
  [lint]="clang-format-22 clang-tidy-22 libfuse3-dev"
  [fuzz]="clang-22 libclang-rt-22-dev"
  [bench]="fio e2fsprogs libfuse3-dev"
)

wanted=()
for purpose in "${@:-build}"; do
  read -r -d '' -a names <<<"${packages[$purpose]:?is not a purpose}" || true
  wanted+=("${names[@]}")
done

if ! command -v dpkg-query >/dev/null; then
  echo "This is not Debian; make sure that you have the equivalents of: ${wanted[*]}" >&2
  exit 0
fi

missing=()
for name in "${wanted[@]}"; do
  [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$name" 2>/dev/null) == installed ]] ||
    missing+=("$name")
done
((${#missing[@]} > 0)) || exit 0

echo "Installing ${missing[*]}"
as_root=(env DEBIAN_FRONTEND=noninteractive)
((EUID == 0)) || as_root=(sudo "${as_root[@]}")
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}"
