PYTHON ?= python3
BIN := .venv/bin
WORKDIR ?= outputs

.PHONY: run install test lint ui bench gpu-check reproduce

run: install
	$(BIN)/python run.py $(ARGS)

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ui: install
	$(BIN)/python run.py task=ui workdir="$(WORKDIR)" $(ARGS)

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, so that it also runs offline, in a GPU host's own Python.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu $(ARGS)

reproduce: install
	$(BIN)/python run.py task=reproduce workdir="$(WORKDIR)" $(if $(COCO),task.coco="$(COCO)") \
		$(if $(MOT),task.mot="$(MOT)") $(if $(VQAV2),task.vqav2="$(VQAV2)") \
		$(if $(VQA_RAD),task.vqa_rad="$(VQA_RAD)") $(ARGS)
