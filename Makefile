# Shortcuts over CMake. Each installs the Debian packages that it lacks.

VENV := build/venv
DEMO := build/demo

.PHONY: all configure python test demo lint sanitize clean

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

sanitize:
	tools/setup.sh build
	for preset in asan tsan; do \
	  cmake --preset $$preset && cmake --build --preset $$preset --target swapline_tests && \
	  ctest --preset $$preset || exit; \
	done

clean:
	rm -rf build build-*
