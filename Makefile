VENV ?= .venv
PYTHON ?= python$(shell cat .python-version)
# More for pip to install, such as a particular build of torch.
ALSO ?=
# With SMALL=1, test-gpu and benchmark-gpu need no GPU.
SMALL ?=
BIN := $(VENV)/bin

.PHONY: demo test test-unit test-gpu benchmark-gpu lint

demo: $(VENV)/.installed
	$(BIN)/tad-eval compare --model demo --tasks tad_demo,tad_demo_choice,tad_demo_captions --output results/demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow" --ignore tests/gpu

# --confcutdir leaves out tests/conftest.py, which imports torch.
test-unit: $(VENV)/.installed-dev
	$(BIN)/pytest --confcutdir tests/unit -m "not slow" tests/unit

test-gpu: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses $(if $(SMALL),2 --small,0) tests/gpu tests/integration/engine/test_attention.py \
		tests/integration/engine/test_triton_kernels.py -k "not compiles"

benchmark-gpu: $(VENV)/.installed
	$(BIN)/python benchmarks/gpu.py $(if $(SMALL),--small)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable . $(ALSO)
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]" $(ALSO)
	touch $@ $(VENV)/.installed
