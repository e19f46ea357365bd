# Every target sets up what it needs in .venv. It takes Python 3.11+, make and a C++ compiler.
# PYCONV_CUDA=1 or 0 forces the GPU back end in or out. ARGS is passed on to the program.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/$(VENV)/nvcc/nvidia/cu13/bin:$(PATH)

SOURCES := pyproject.toml CMakeLists.txt $(shell find cmake include src -type f ! -name "*.pyc") \
	$(wildcard pyconv/*.pyx pyconv/*.pxd pyconv/*/*.pyx pyconv/*/*.pxd)
BUILD := --config-settings=build-dir=build/package
# cuBLAS is a 400 MB download, so only a machine that can use it gets it.
CARDS := $(shell PYTHONPATH=cmake $(PYTHON) -Bc "import gpu_build; print(*gpu_build.usable_cards())")
GPU_EXTRA := $(if $(filter 0,$(PYCONV_CUDA)),,$(and $(CARDS),cuda13))
# Another setting, or other cards, make another build.
CHOICE := $(strip $(PYCONV_CUDA) $(PYCONV_GPU_CODE) $(CARDS))
CHOSEN := $(and $(CHOICE),$(VENV)/chosen-$(firstword $(shell echo "$(CHOICE)" | cksum)))

.PHONY: demo test quick test-minimums test-torch test-aarch64 fuzz bench docs lint wheel \
	check-turing check-install clean

demo: $(VENV)/with-examples
	$(BIN)/python examples/denoise.py $(ARGS)

test: $(VENV)/with-test
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal $(ARGS)

# The bindings and the test tools are installed once, and not again when a source changes.
quick:
	@test -f $(VENV)/with-test || $(MAKE) $(VENV)/with-test
	scripts/quick.sh $(ARGS)

test-minimums: $(VENV)/with-test
	$(BIN)/python scripts/check_minimums.py $(ARGS)

# The oldest and the newest PyTorch that pyconv is known to work with.
test-torch: $(VENV)/with-test
	$(BIN)/python scripts/check_minimums.py --torch 2.10.0
	$(BIN)/python scripts/check_minimums.py --torch 2.14.1

test-aarch64:
	scripts/test-aarch64.sh $(ARGS)

fuzz: $(VENV)/with-test
	scripts/sanitize.sh $(ARGS)

bench: $(VENV)/with-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

docs: $(VENV)/with-test
	$(BIN)/pip install --quiet --group docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/docs

lint: $(VENV)/with-test
	$(BIN)/pip install --quiet --group lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint pyconv examples tests
	@$(BIN)/clang-format --dry-run --Werror $(filter %.h %.cpp %.cu %.cuh,$(SOURCES)) \
		$(shell find examples tests -name "*.c")
	$(BIN)/mypy

# The one source that uses most of Turing's stand-ins. `make wheel` compiles the rest for it.
check-turing: $(VENV)/with-test
	nvcc -std=c++20 --expt-relaxed-constexpr -Iinclude -Isrc -arch=sm_75 -cubin -o build/turing.cubin \
		src/cuda/conv/implicit_gemm/sm80/kernels_sm80.cu

# The wheel is built from the sdist, which shows that the sdist is complete.
wheel: $(VENV)/created
	$(BIN)/pip install --quiet --group wheel
	rm -rf dist
	PYCONV_GPU_CODE=all $(BIN)/pyproject-build -Ccmake.define.PYCONV_BUNDLE_OPENMP=ON
	$(BIN)/auditwheel repair --wheel-dir dist dist/*-linux_*.whl
	rm dist/*-linux_*.whl
	$(BIN)/abi3audit --strict --summary dist/*.whl

check-install: wheel
	$(BIN)/python scripts/check_install.py

clean:
	rm -rf $(VENV) build dist out

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	touch $@

$(CHOSEN): | $(VENV)/created
	rm -f $(VENV)/chosen-*
	touch $@

# An editable install with one extra, so that changes to Python files need no build. If nvcc must come
# from PyPI it is kept, since pip's own copy would move, and have every kernel compiled each time.
$(VENV)/with-%: $(SOURCES) $(CHOSEN) | $(VENV)/created
	@echo "Compiling pyconv. The first time takes a few minutes, and longer with CUDA."
	@$(BIN)/python cmake/gpu_build.py | xargs -r $(BIN)/pip install --quiet --target $(VENV)/nvcc
	$(BIN)/pip install --quiet $(BUILD) --editable ".[$*$(GPU_EXTRA:%=,%)]"
	$(BIN)/python -m pyconv
	touch $@
