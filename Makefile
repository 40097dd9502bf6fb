PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

# `native` compiles for this machine's GPU, or for one architecture if it has none. Wheels and CI
# take `all`.
TRTRNN_CUDA_ARCH ?= native

# Ninja would start more compilers than there are cores, which is slower.
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)

NATIVE := $(shell find plugins -type f)
C_FAMILY := $(shell find plugins tests samples -type f ! -path 'tests/stored/*' \
	\( -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \))

.PHONY: demo test test-quick test-slow check-wheel check-install check-arm check-c check-models
.PHONY: check-samples fuzz lint format docs bench install
.PHONY: gpu-build gpu-check gpu-publish gpu-sanitize clean

demo: $(if $(wildcard .venv/.installed-*),install,.venv/.demo)
	$(BIN)/python samples/char_lm.py $(ARGS)

# A thread that spins would take the other worker's core. With `worksteal`, neighbouring tests stay
# with one worker, and share its exported files.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist worksteal

test: install
	$(PYTEST) --ignore tests/test_samples.py $(ARGS)

# Each of these trains a model in a process of its own.
check-samples: install
	$(PYTEST) tests/test_samples.py $(ARGS)

# This takes a cross-section of every layer, without the emulator, compilers or other processes.
QUICK_TESTS := tests/native/test_core.py tests/ops tests/nn tests/stored \
	$(addprefix tests/export/, graph pytorch/test_to_onnx.py pytorch/test_axis_probing.py \
		runtime/test_onnxruntime.py runtime/tensorrt/test_builder.py tools/test_cli.py)
NOT_QUICK := emulat or sixteen or baseline or inductor or test_on_a_gpu or test_properties \
	or test_pytorch_integration or test_training

test-quick: install
	$(PYTEST) $(QUICK_TESTS) -m 'not gpu' -k 'not ($(NOT_QUICK))' $(ARGS)

# These run one at a time, since each takes most of the memory.
test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

check-wheel:
	$(MAKE) install TRTRNN_CUDA_ARCH=all
	$(BIN)/pytest -m install tests/install -k the_wheel

check-install:
	$(MAKE) install TRTRNN_CUDA_ARCH=all
	$(BIN)/pytest -m install tests/install $(ARGS)

# This needs Debian's packages g++-aarch64-linux-gnu and qemu-user. Each worker takes one CPU.
check-arm: install
	cmake -G Ninja -S tests/arm -B build/arm --toolchain $(CURDIR)/plugins/cmake/aarch64.cmake
	cmake --build build/arm
	$(PYTEST) --dist loadgroup -m arm tests/arm $(ARGS)

# No wheel has ONNX Runtime's C header. To do without micromamba, name an unpacked release here.
ONNXRUNTIME_ROOT ?= build/onnxruntime

build/onnxruntime:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ -c conda-forge 'onnxruntime-cpp=1.24.2=*cpu'

check-c: install $(ONNXRUNTIME_ROOT)
	ONNXRUNTIME_ROOT=$(abspath $(ONNXRUNTIME_ROOT)) $(BIN)/pytest -m c_sample tests/test_c_sample.py $(ARGS)

check-models: install build/models/.installed
	$(BIN)/python -m tests.models $(ARGS)

# Each run starts from another seed. A failure prints the command that repeats it.
SEED := $(shell date +%s)000000
TRIALS := 20000

fuzz: .venv/.requirements
	cmake -G Ninja -S tests/simt -B build/simt
	cmake --build build/simt --target fuzz
	build/simt/fuzz plan $(SEED) $$((100 * $(TRIALS)))
	build/simt/fuzz run $(SEED) $(TRIALS)
	build/simt/fuzz programs $(SEED) $(TRIALS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(C_FAMILY)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: .venv/.requirements
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(C_FAMILY)

docs: install
	$(BIN)/python -m tests.docs.node_tables

bench: install build/benchmarks/.installed
	$(BIN)/python -m tests.benchmarks $(ARGS)
	$(BIN)/python -m tests.benchmarks.memory
	$(BIN)/python -m tests.benchmarks.cell_costs

install: .venv/.installed-$(TRTRNN_CUDA_ARCH)

PIP := $(BIN)/pip install --quiet --no-compile
BUILD := $(PIP) --no-build-isolation --editable '.[torch,onnxruntime,tensorrt-rtx]' \
	--config-settings build-dir=build/native \
	--config-settings cmake.define.TRTRNN_CUDA_ARCH=$(TRTRNN_CUDA_ARCH)

.venv/.build-requirements: requirements-build.txt
	$(PYTHON) -m venv .venv
	$(PIP) -r $<
	touch $@

.venv/.requirements: requirements-dev.txt .venv/.build-requirements
	$(PIP) -r $<
	touch $@

build/%/.installed: tests/%/requirements.txt | .venv/.requirements
	rm -rf $(@D)/site
	$(PIP) --no-deps --target $(@D)/site -r $<
	touch $@

# The demo needs no test tools, and the CPU kernels for this CPU alone. A later `make install`
# keeps what this has compiled.
.venv/.demo: .venv/.build-requirements pyproject.toml $(NATIVE)
	$(BUILD) --config-settings cmake.define.TRTRNN_CPU_LEVELS=native
	touch $@

# compileall takes pip's place because it uses every core. Some of torch's files are written for a
# newer Python, and it reports those as failures.
.venv/.installed-$(TRTRNN_CUDA_ARCH): .venv/.requirements pyproject.toml $(NATIVE)
	rm -f .venv/.installed-* .venv/.demo
	$(BUILD) --config-settings cmake.define.TRTRNN_CPU_LEVELS=all
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	touch $@

# With a GPU these download nothing. They use the torch, pytest, scikit-build-core and nvcc that
# $(PYTHON) has (those of .venv, if it exists), and compile for the GPU at hand alone.
GPU_PYTHON := PYTHONPATH=$(CURDIR)/build/gpu/site:$$PYTHONPATH $(PYTHON)
SEES_GPU := $(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "PyTorch sees no CUDA device")'

gpu-build:
	@$(SEES_GPU)
	$(PYTHON) -m pip install --quiet --no-index --no-build-isolation --no-deps --upgrade \
		--target build/gpu/site --config-settings build-dir=build/gpu/native \
		--config-settings cmake.define.TRTRNN_CUDA_ARCH=native .

# Without a GPU the same stages run on the emulator.
gpu-check:
	@if $(SEES_GPU) 2>/dev/null; then \
		$(MAKE) gpu-build && $(GPU_PYTHON) -m tests.gpu $(STAGES); \
	else \
		$(MAKE) install && $(BIN)/python -m tests.gpu $(STAGES); \
	fi

gpu-publish:
	$(PYTHON) -m tests.gpu --publish

# Without the caching allocator every tensor has bounds of its own. The large sizes would take the
# sanitizer minutes, and shorter tests reach each schedule and each depth of polling.
TOOLS := memcheck racecheck

gpu-sanitize: gpu-build
	for tool in $(TOOLS); do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--kernel-name kns=trtrnn env $(GPU_PYTHON) -m pytest -q -m gpu tests/ops \
			tests/gpu/test_scan.py --ignore tests/ops/test_properties.py \
			-k 'float64 and not large_sizes' || exit; \
	done

clean:
	rm -rf build .venv
