#!/usr/bin/env bash
# Checks formatting, static analysis and types. Run it through `make lint`.
set -euo pipefail
cd "$(dirname "$0")/.."

git ls-files -z '*.cpp' '*.hpp' '*.cu' | xargs -0 clang-format-22 --dry-run --Werror
ruff check
ruff format --check
mypy
cmake --preset lint --log-level=warning
run-clang-tidy-22 -p build-lint -quiet -j "$(nproc)" -extra-arg=-Wno-unknown-warning-option \
  "^$PWD/(?!build).*\.cpp$" '^(?!.*nanobind).*/Unity/'
