# Each target first installs what it needs into .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal --durations 20
EXTRAS := torch,hf,openvino,tensorflow,paddle,executorch,audio,vision,parquet,ray,serve,dev
NATIVE := $(wildcard native/*.h native/*.cpp native/vector/*)
CPP := $(NATIVE) $(wildcard tests/native/*.cpp tests/native/*.h benchmarks/*.cpp)
INSTALLED := pyproject.toml constraints.txt $(NATIVE)

# The installs, the linter and the tests share the kernels' object files.
export MODELPORT_OBJECTS := $(CURDIR)/build/objects

.PHONY: demo test test-rest lint format install

demo: .venv/.demo
	$(BIN)/modelport optimize examples/spectrogram_classifier.py -o out/demo --budget 50 --force

test: .venv/.all
	$(PYTEST) -m "not slow"

test-rest: .venv/.all
	$(PYTEST) -m slow

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)
# Installing compiles the kernels quietly, and only if it can. Here a warning is an error.
	$(BIN)/python native/build.py

format: .venv/.all
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

install: .venv/.all

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The demo imports a small part of torch, so compiling all of it ahead would take longer than the demo does.
.venv/.demo: $(INSTALLED) | $(BIN)/python
	$(PIP) --no-compile --editable ".[torch]"
	touch $@

.venv/.all: $(INSTALLED) | $(BIN)/python
	$(PIP) --editable ".[$(EXTRAS)]"
# Keras 2, whose own dependencies would bring a second TensorFlow.
	$(PIP) --no-deps tf-keras
# paddle2onnx asks for an older onnx than the other extras are tested with, and never imports it.
	$(PIP) --no-deps paddle2onnx
	touch .venv/.demo $@
