# Every target sets up .venv first, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile
EXTRAS := torch,hf,openvino,tensorflow,paddle,executorch,audio,vision,parquet,ray,serve,dev
READY := .venv/.installed
NATIVE := $(wildcard native/*.h native/*.cpp native/vector/*)
CPP := $(NATIVE) $(wildcard tests/native/*.cpp tests/native/*.h benchmarks/*.cpp)

.PHONY: demo test test-all lint format install

demo: $(READY)
	$(BIN)/modelport optimize examples/spectrogram_classifier.py -o out/demo --budget 60 --force

test: $(READY)
	$(PYTEST) -m "not slow"

test-all: $(READY)
	MODELPORT_KILLS=$${MODELPORT_KILLS:-50} $(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)
# Installing compiles the kernels quietly, and only if it can. Here a warning is an error.
	$(BIN)/python native/build.py

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

install: $(READY)

$(READY): pyproject.toml constraints.txt $(NATIVE)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
# Keras 2, whose own dependencies would bring a second TensorFlow.
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps tf-keras
# paddle2onnx asks for an older onnx than the other extras are tested with, and never imports it.
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps paddle2onnx
	touch $@
