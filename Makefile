PYTHON ?= python$(shell cat .python-version)
# Class directories of JPEG images, and a directory of out-of-distribution images.
PHOTOS ?= $(ICNJAX_DATA_DIR)/flowers
OOD_DIRECTORY ?= $(ICNJAX_DATA_DIR)/facade/test_dev
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
REPRODUCE := taskset -c 0 $(BIN)/python experiments/reproduce.py

.PHONY: demo test stress lint bench bench-gpu results

demo: .venv/.core
	@$(BIN)/python experiments/demo.py

test: .venv/.dev
	$(BIN)/pytest -q -n 2 -m "not slow"

stress: .venv/.dev
	$(BIN)/pytest -q -m slow
	$(BIN)/pytest -v -rP tests/stress

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench
	$(BIN)/python experiments/speed/run.py
	$(BIN)/python experiments/speed/warps.py
	$(BIN)/python experiments/speed/networks.py segmentation
	$(BIN)/python experiments/speed/networks.py zoo
	$(BIN)/python experiments/speed/predict.py $(PHOTOS)
	$(BIN)/python experiments/speed/startup.py
	$(BIN)/python experiments/speed/commands.py
	$(BIN)/icnjax bench layers --out=runs/bench
	cp runs/bench/layers.md runs/bench/layers.png experiments/results/
	$(BIN)/icnjax bench samplers --out=runs/bench

bench-gpu: .venv/.bench .venv/.cuda
	$(BIN)/python experiments/speed/run.py --gpu

results: .venv/.pretrained
	$(BIN)/python experiments/small_mnist.py
	$(BIN)/python experiments/round_cost.py
	$(BIN)/python experiments/few_labels.py
	$(BIN)/python experiments/clonal.py
	$(BIN)/python experiments/photos.py $(PHOTOS) $(OOD_DIRECTORY)
	$(BIN)/python experiments/many_photos.py
	taskset -c 0 $(BIN)/python experiments/segmentation.py
	taskset -c 0 $(BIN)/python experiments/zoo.py
	taskset -c 0 $(BIN)/python experiments/search.py
	$(REPRODUCE) table1 --attack --rows '*softmax' dbn
	$(REPRODUCE) table1 --seeds 0 --rows '*one_vs_all'
	$(REPRODUCE) table2 --seeds 0 --rows '*softmax'
	$(REPRODUCE) figure3 --seeds 0
	$(REPRODUCE) mnist --seeds 0
	$(REPRODUCE) grain --seeds 0
	$(REPRODUCE) table3 --seeds 0 --rows '[psni]*softmax'

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -e .
	@touch $@

.venv/.dev .venv/.bench .venv/.cuda .venv/.pretrained: .venv/.%: .venv/.core
	$(PIP) -e '.[$*]'
	@touch $@
