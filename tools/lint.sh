#!/usr/bin/env bash
# Checks formatting, static analysis and types. Run it through `make lint`.
set -euo pipefail
cd "$(dirname "$0")/.."

git ls-files -z '*.cpp' '*.hpp' | xargs -0 clang-format-14 --dry-run --Werror
ruff check
ruff format --check
mypy
run-clang-tidy-19 -p build -quiet -j "$(nproc)" "^$PWD/(?!build)"
