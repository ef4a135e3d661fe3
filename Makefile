# Each command does its own set-up, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
INSTALLED := .venv/installed
NATIVE := $(shell find ops cmake -type f) CMakeLists.txt pyproject.toml
CXX_FILES := $(shell find ops tests examples -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

.PHONY: test demo bench lint sanitize

test: $(INSTALLED)
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(ARGS)

demo: $(INSTALLED)
	$(BIN)/python examples/digits.py

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(or $(ARGS),operators)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run -Werror $(CXX_FILES)
	$(BIN)/mypy onnx_ext export

# The kernel tests, on a second build with AddressSanitizer and UBSan.
sanitize: $(INSTALLED)
	$(BIN)/cmake -S . -B build/sanitize -G Ninja -DCMAKE_MAKE_PROGRAM=$(CURDIR)/$(BIN)/ninja \
	  -DONNX_EXT_SANITIZE=ON -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python \
	  -Dpybind11_DIR="$$($(BIN)/python -m pybind11 --cmakedir)"
	$(BIN)/cmake --build build/sanitize
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 ONNX_EXT_TEST_BUILD=build/sanitize \
	  $(BIN)/pytest -q -n auto --maxprocesses 4 --capture=sys tests/kernels \
	  tests/test_tensorrt.py::test_enqueue_on_emulated_kernels $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(INSTALLED): $(NATIVE) | $(BIN)/pip
	@echo "Installing into .venv and compiling the kernels. The first time takes a few minutes."
	$(BIN)/python -m pip install -q --upgrade pip
	$(BIN)/pip install -q '$(TORCH)' -e '.[dev]' -C build-dir=build/dev $(PIP_ARGS)
	touch $@
