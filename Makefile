# Shortcuts over CMake. Each installs the Debian packages that it lacks.

VENV := build/venv
DEMO := build/demo
SEED := 1
FUZZERS := manifest safetensors_header safetensors_index
FUZZ_OPTIONS := -max_total_time=600

.PHONY: all configure python test demo lint sanitize simulate fuzz clean

all: configure
	cmake --build --preset release

configure:
	tools/setup.sh build
	cmake --preset release

# The package becomes importable from build/python.
python: $(VENV)/ready
	tools/setup.sh build
	cmake --preset release -DSWAPLINE_PYTHON=ON -DPython_EXECUTABLE=$(CURDIR)/$(VENV)/bin/python
	cmake --build --preset release

$(VENV)/ready: tests/requirements.txt
	tools/setup.sh test
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	touch $@

test: python
	ctest --preset release
	$(VENV)/bin/pytest

demo: configure
	cmake --build --preset release --target train_lm swapline_cli
	rm -rf $(DEMO) && mkdir -p $(DEMO)
	cat README.md docs/*.md include/swapline/*.hpp aio/*.?pp swapper/*/*.?pp > $(DEMO)/text
	build/bin/train_lm --text $(DEMO)/text --dir $(DEMO)/store --params 30M --memory 32MiB \
	  --steps 100 --batch 256 --resume
	@echo
	build/bin/swapline inspect $(DEMO)/store

lint: python
	tools/setup.sh lint
	PATH="$(CURDIR)/$(VENV)/bin:$$PATH" tools/lint.sh

compile-%:
	tools/setup.sh build $(filter fuzz,$*)
	cmake --preset $*
	cmake --build --preset $*

sanitize: compile-asan compile-tsan
	ctest --preset asan
	ctest --preset tsan

# The long form of what `make test` runs briefly.
simulate: all
	cd build && bin/swapline_simulator faults 10000 $(SEED)
	cd build && bin/swapline_simulator ranks 2000 $(SEED)
	cd build && bin/swapline_simulator kills 500 $(SEED)
	ctest --preset release --tests-regex Mutant --verbose
	cd build && SWAPLINE_ENDURANCE_STEPS=10000 bin/swapline_tests --gtest_filter='Endurance.*'

fuzz: compile-fuzz
	for name in $(FUZZERS); do tests/fuzz/run.sh $$name $(FUZZ_OPTIONS) || exit; done

clean:
	rm -rf build build-*
