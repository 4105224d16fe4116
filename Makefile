# `make demo` and `make test` set up all that they need, in .venv.
# With PYTHON=... they use that interpreter and its packages instead, and install nothing.

ifndef PYTHON
PYTHON := .venv/bin/python
RUNTIME := .venv/runtime.done
TOOLS := .venv/tools.done
endif

BIN = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))')

.PHONY: demo test stress lint bench clean

# Importing torchops from the checkout builds the extension when it is missing or out of date.
demo: $(RUNTIME)
	$(PYTHON) -m torchops demo

test: $(TOOLS)
	$(PYTHON) -m torchops info
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist worksteal

stress: $(TOOLS)
	$(PYTHON) -m pytest -q --stress -m stress

lint: $(TOOLS)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(BIN)/lint-imports --no-cache
	$(PYTHON) .ci/layers.py
	git ls-files '*.h' '*.cuh' '*.cpp' '*.cu' | xargs $(BIN)/clang-format --dry-run -Werror

bench: $(TOOLS)
	$(PYTHON) -m torchops bench

clean:
	rm -rf .venv build dist *.egg-info torchops/_C.*

.venv/runtime.done:
	python3 -m venv .venv
	$(PYTHON) -m pip install 'torch>=2.11,<2.15' ninja nvidia-ml-py 'setuptools>=77' numpy
	touch $@

.venv/tools.done: requirements-dev.txt .venv/runtime.done
	$(PYTHON) -m pip install -r requirements-dev.txt
	touch $@
