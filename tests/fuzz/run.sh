#!/usr/bin/env bash
# Runs one fuzzer within 1 GiB: run.sh NAME [LIBFUZZER_OPTION...]. Use it through `make fuzz`.
set -euo pipefail
cd "$(dirname "$0")/../../build-fuzz"
name=$1
options=(-rss_limit_mb=1024 -timeout=10 -use_value_profile=1 "${@:2}")
# The cap is for the parser, and not for what ASan keeps about memory that has been freed.
export ASAN_OPTIONS=quarantine_size_mb=32:malloc_context_size=2

mkdir -p "corpus/$name"
if [[ $name == manifest ]]; then
  options+=(-seed_inputs="$(find ../tests/golden -name '*.manifest' | sort | paste -sd ,)")
else
  options+=(-dict=../tests/fuzz/json.dict "../tests/fuzz/seeds/$name")
fi
if ! "bin/fuzz_$name" "corpus/$name" "${options[@]}" 2>"$name.log"; then
  tail -n 60 "$name.log"
  exit 1
fi
echo "$name: $(grep DONE "$name.log")"
