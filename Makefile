PYTHON ?= python3
BIN := .venv/bin
WORKDIR ?= outputs

.PHONY: run picture install test test-quick lint docs ui bench gpu-check reproduce

# Each of these files marks that .venv has what the name says.
.venv/.core: EXTRAS =
.venv/.extras: EXTRAS = [dicom,hdf5,heif,ocr,onnx,optuna]
.venv/.dev: EXTRAS = [dev]
.venv/.core .venv/.extras .venv/.dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".$(EXTRAS)"
	touch .venv/.core $@

run: .venv/.core
	$(BIN)/python run.py $(ARGS)

picture: .venv/.core
	$(BIN)/python -m benchmarks.depths $(ARGS)

install: .venv/.extras

test: .venv/.dev
	$(BIN)/python -m compileall -q bodhi_exp  # or, where Python writes no bytecode, each command compiles it again
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

# The parts by themselves, without the tasks, the attacks and the commands that join them.
QUICK := assessors audit backbones client core data grouping mechanisms mixture pruning reporting sensitivity vlm
test-quick: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(addprefix tests/,$(QUICK)) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/python -m tests.docs.settings_page

ui: .venv/.core
	$(BIN)/python run.py task=ui workdir="$(WORKDIR)" $(ARGS)

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, so that it also runs offline, in a GPU host's own Python.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu $(ARGS)

reproduce: .venv/.core
	$(BIN)/python run.py task=reproduce workdir="$(WORKDIR)" $(if $(COCO),task.coco="$(COCO)") \
		$(if $(MOT),task.mot="$(MOT)") $(if $(VQAV2),task.vqav2="$(VQAV2)") \
		$(if $(VQA_RAD),task.vqa_rad="$(VQA_RAD)") $(ARGS)
