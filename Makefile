PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

NATIVE := $(shell find plugins -type f)
C_FAMILY := $(shell find plugins tests samples -type f \
	\( -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \))

.PHONY: demo test test-slow check-wheel check-install fuzz lint format bench
.PHONY: install gpu-build gpu-check gpu-publish gpu-sanitize clean

demo: install
	$(BIN)/python samples/char_lm.py $(ARGS)

test: install
	$(BIN)/pytest -n 2 $(ARGS)

# One at a time, since each takes most of the memory.
test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

check-wheel: install
	$(BIN)/pytest -m install tests/install -k the_wheel

check-install: install
	$(BIN)/pytest -m install tests/install $(ARGS)

# Each run starts from another seed. A failure prints the command that repeats it.
SEED := $(shell date +%s)000000
TRIALS := 20000

fuzz: .venv/.requirements
	cmake -G Ninja -S tests/simt -B build/simt
	cmake --build build/simt --target fuzz
	build/simt/fuzz plan $(SEED) $$((100 * $(TRIALS)))
	build/simt/fuzz run $(SEED) $(TRIALS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(C_FAMILY)
	$(BIN)/mypy

format: .venv/.requirements
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(C_FAMILY)

bench: install
	$(BIN)/python -m tests.benchmarks $(ARGS)
	$(BIN)/python -m tests.benchmarks.memory

install: .venv/.installed

.venv/.requirements: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r $<
	touch $@

.venv/.installed: .venv/.requirements pyproject.toml $(NATIVE)
	$(BIN)/pip install --quiet --no-build-isolation --config-settings build-dir=build/native \
		--editable '.[torch,onnxruntime,tensorrt-rtx]'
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
			--ignore tests/ops/test_properties.py -k 'float64 and not large_sizes' || exit; \
	done

clean:
	rm -rf build .venv
