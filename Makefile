# Each target sets up what it needs in .venv. To use an environment that already has the
# dependencies, and install nothing, name its interpreter: make gpu PYTHON=python3

PYTHON ?= .venv/bin/python
NATIVE_SOURCES := $(shell find _ext planner/execution/kernels -name '*.[ch]pp' -o -name '*.h' -o -name '*.cu')
PYTEST = $(PYTHON) -m pytest

ifeq ($(PYTHON),.venv/bin/python)
RUNTIME := .venv/runtime-installed
DEVELOPMENT := .venv/development-installed
endif

.PHONY: compare test test-slow lint bench build traces gpu clean

compare: build
	$(PYTHON) -m planner.compare traces/*.json

test: build $(DEVELOPMENT)
	$(PYTEST) -q -n auto -m "not slow" --benchmark-disable

test-slow: build $(DEVELOPMENT)
	$(PYTEST) -q -m slow --benchmark-disable

bench: build $(DEVELOPMENT)
	$(PYTEST) -q tests/benchmarks --benchmark-columns=min,median,rounds --benchmark-sort=name

lint: $(DEVELOPMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(dir $(PYTHON))cython-lint _ext/bindings/*.p[xy][dx]
	$(dir $(PYTHON))clang-format --dry-run --Werror $(NATIVE_SOURCES)

traces: build $(DEVELOPMENT)
	$(PYTHON) -m traces.record

# Everything that needs a GPU. The gpu tests include the allocator models against fresh snapshots.
gpu: build $(DEVELOPMENT)
	$(PYTHON) -m traces.record
	PLANNER_REQUIRE_GPU=1 $(PYTEST) -q -m gpu --benchmark-disable
	$(PYTHON) -m planner.compare traces/*.json --replay gpu

build: $(RUNTIME)
	@$(PYTHON) -c "import planner" 2>/dev/null || $(PYTHON) setup.py -q build_ext --inplace

clean:
	rm -rf build dist *.egg-info planner/_native/*.so planner/_native/_built_from.py

# CuPy is added where there is a driver, so that plans replay on the GPU.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \(1[23]\).*/\1/p')
INSTALL = $(PYTHON) -m pip install --quiet --disable-pip-version-check

.venv/runtime-installed: pyproject.toml
	python3 -m venv .venv
	$(INSTALL) "setuptools>=77" "Cython>=3.1"
	$(INSTALL) --no-build-isolation --editable . $(if $(CUDA),"cupy-cuda$(CUDA)x[ctk]")
	touch $@

.venv/development-installed: .venv/runtime-installed
	$(INSTALL) --no-build-isolation --editable ".[dev]"
	touch $@
