# Each target sets up what it needs in .venv. To use an environment that already has the
# dependencies, and install nothing, name its interpreter: make test PYTHON=python3

# `make gpu` takes python3 where there is no .venv, since a GPU machine may have no network.
ifeq ($(MAKECMDGOALS)$(wildcard .venv/development-installed),gpu)
PYTHON ?= python3
endif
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

.PHONY: compare test gates test-slow lint bench build traces gpu gpu-stand-in wheels analysis schemas sanitize clean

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

# Everything that needs a GPU, or only PARTS="example tests". It uses no network.
gpu: export PYTHONPATH := $(abspath build/site)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu: build
	$(PYTHON) -m tests.gpu_run $(PARTS) $(if $(ARCHIVE),--archive $(ARCHIVE))

gpu-stand-in: build $(DEVELOPMENT)
	$(PYTHON) -m tests.stand_in --dry -m tests.gpu_run --tiny $(PARTS)

# For a GPU machine with no network: the dependencies that an image with PyTorch is likely to lack.
WHEELS = chardet highspy ijson json-repair msgspec plotly narwhals \
  jsonschema jsonschema-specifications referencing rpds-py
WHEELS_PYTHON ?= 3.12
wheels:
	rm -rf wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --dest wheels \
	  --python-version $(WHEELS_PYTHON) \
	  $(foreach libc,2014 _2_17 _2_24 _2_27 _2_28,--platform manylinux$(libc)_x86_64) $(WHEELS)

build/site: $(wildcard wheels/*.whl)
	rm -rf $@ && mkdir -p $@
	$(if $^,$(INSTALL) --no-index --no-deps --target $@ $^)

build: $(RUNTIME) $(if $(filter gpu,$(MAKECMDGOALS)),build/site)
	@$(PYTHON) -c "import planner" 2>/dev/null || $(PYTHON) setup.py -q build_ext --inplace
	@$(PYTHON) -m compileall -q planner

analysis: build
	$(PYTHON) -m analysis.sharing
	$(PYTHON) -m analysis.recomputation
	$(PYTHON) -m analysis.techniques
	$(PYTHON) -m tests.stand_in --dry -m analysis.long_context
	PLANNER_CORPUS=$(PLANNER_CORPUS) $(PYTHON) -m analysis.allocators

schemas: build $(DEVELOPMENT)
	$(PYTHON) -m tests.support.schemas

# The suite against a build with ASan and UBSan, made in a copy so that this build is left alone.
# Timed gates are left out, as are NVRTC, Chromium and the stand-in, which do not run under ASan.
SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS -g1
sanitize: $(DEVELOPMENT)
	rm -rf build/sanitize && mkdir -p build/sanitize
	git ls-files --cached --others --exclude-standard | tar -cf - -T - | tar -xf - -C build/sanitize
	cd build/sanitize && PLANNER_CXXFLAGS="$(SANITIZERS)" $(INTERPRETER) setup.py -q build_ext -i
	cd build/sanitize && PLANNER_CORPUS=$(abspath $(PLANNER_CORPUS)) \
	  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:protect_shadow_gap=0 \
	  LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	  $(INTERPRETER) -m pytest -q -n auto -m "not slow and not gpu and not cuda and not gate" \
	  -k "not nvrtc and not test_page and not under_trainer" --benchmark-disable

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
