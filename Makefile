# Each target sets up what it needs in .venv. To use an environment that already has the
# dependencies, and install nothing, name its interpreter: make gpu PYTHON=python3

PYTHON ?= .venv/bin/python
NATIVE_SOURCES := $(shell find _ext tests/stand_in/native planner/execution/replay/kernels -name '*.[ch]pp' -o -name '*.h' -o -name '*.cu')
PLANNER_CORPUS ?= ../shared/corpus
INTERPRETER = $(abspath $(shell command -v $(PYTHON)))
WITH_TOOLS = PATH="$(dir $(INTERPRETER)):$$PATH"
PYTEST = $(PYTHON) -m pytest

ifeq ($(PYTHON),.venv/bin/python)
RUNTIME := .venv/runtime-installed
DEVELOPMENT := .venv/development-installed
endif

.PHONY: compare test gates test-slow lint bench build traces gpu analysis schemas sanitize clean

compare: build
	$(PYTHON) -m planner.compare traces/*.json

test: build $(DEVELOPMENT)
	OMP_NUM_THREADS=1 $(PYTEST) -q -n auto --dist worksteal -m "not slow" --benchmark-disable

gates: build $(DEVELOPMENT)
	OMP_NUM_THREADS=1 $(PYTEST) -q -m gate --benchmark-columns=min,rounds

test-slow: build $(DEVELOPMENT)
	$(PYTEST) -q -m slow --benchmark-disable

bench: build $(DEVELOPMENT)
	$(PYTEST) -q tests/benchmarks --benchmark-columns=min,median,rounds --benchmark-sort=name

lint: $(DEVELOPMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(WITH_TOOLS) lint-imports --no-cache
	$(WITH_TOOLS) cython-lint _ext/bindings/*.p[xy][dx]
	$(WITH_TOOLS) clang-format --dry-run --Werror $(NATIVE_SOURCES)

traces: build $(DEVELOPMENT)
	$(PYTHON) -m traces.record

# Everything that needs a GPU. The gpu tests include the allocator models against fresh snapshots.
gpu: build $(DEVELOPMENT)
	$(PYTHON) -m traces.record
	PLANNER_REQUIRE_GPU=1 $(PYTEST) -q -n 4 -m gpu --benchmark-disable
	$(PYTHON) -m planner.compare traces/*.json --replay gpu
	$(PYTEST) -q tests/benchmarks -m gpu --benchmark-columns=min,median,rounds

build: $(RUNTIME)
	@$(PYTHON) -c "import planner" 2>/dev/null || $(PYTHON) setup.py -q build_ext --inplace
	@$(PYTHON) -m compileall -q planner

analysis: build
	$(PYTHON) -m analysis.sharing
	$(PYTHON) -m analysis.recomputation
	$(PYTHON) -m analysis.techniques
	PLANNER_CORPUS=$(PLANNER_CORPUS) $(PYTHON) -m analysis.allocators

schemas: build $(DEVELOPMENT)
	$(PYTHON) -m tests.support.schemas

# The suite against a build with ASan and UBSan, made in a copy so that this build is left alone.
# NVRTC is left out: under ASan it cannot load its built-in functions.
SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS -g1
sanitize: $(DEVELOPMENT)
	rm -rf build/sanitize && mkdir -p build/sanitize
	git ls-files --cached --others --exclude-standard | tar -cf - -T - | tar -xf - -C build/sanitize
	cd build/sanitize && PLANNER_CXXFLAGS="$(SANITIZERS)" $(INTERPRETER) setup.py -q build_ext -i
	cd build/sanitize && PLANNER_CORPUS=$(abspath $(PLANNER_CORPUS)) \
	  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:protect_shadow_gap=0 \
	  LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	  $(INTERPRETER) -m pytest -q -n auto -m "not slow and not gpu" -k "not nvrtc" --benchmark-disable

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
