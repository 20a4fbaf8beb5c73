PYTHON ?= python3
BIN := .venv/bin
OLDEST ?= .venv-oldest
PYTEST_FLAGS ?= -q -n 2 --dist loadfile

.PHONY: demo test test-oldest lint gpu

demo: .venv/installed
	$(BIN)/gpucast predict resnet50 --gpu a100 --batch 64 --precision amp-fp16
	$(BIN)/gpucast predict llama-3.1-8b --gpu h100 --gpus 8 --strategy fsdp --mode train --precision mixed-bf16 --seq-len 4096
	$(BIN)/gpucast generation qwen3-8b --gpu h100 --concurrency 32

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS)

# The same tests, on the lowest version of each dependency that pyproject.toml allows.
test-oldest: $(OLDEST)/installed
	OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest $(PYTEST_FLAGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Tests, crawls and scores the GPU of this machine, with the torch that is installed there.
gpu:
	$(PYTHON) benchmarks/new_gpu.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[transformers,diffusers,ray,ui,dev]'
	touch $@

# pip cannot choose the lowest versions, so uv does. The tools that run the tests stay at their newest.
$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -q uv build hatchling hypothesis pytest pytest-xdist
	$(OLDEST)/bin/uv pip compile -q --python $(OLDEST) --resolution lowest-direct --upgrade \
		--extra transformers --extra diffusers --extra ray --extra ui pyproject.toml -o $(OLDEST)/oldest.txt
	$(OLDEST)/bin/uv pip install -q --python $(OLDEST) -r $(OLDEST)/oldest.txt -e .
	touch $@
