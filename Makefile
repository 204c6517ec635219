PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable
# Live tests wait in real time, so three processes also suit two cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile
MINIMUM := build/minimum
MINIMUM_TESTS := tests/cli/test_platform.py tests/cli/test_image_command.py tests/images/test_files.py \
    tests/compatibility tests/concealment/test_weights.py tests/runtime/test_monitoring.py tests/test_smoke.py

.PHONY: demo test test-all test-minimum lint benchmark

demo: $(VENV)/installed
	mkdir -p demo
	$(BIN)/streamconceal inspect samples/bunny-damaged.ts
	$(BIN)/streamconceal repair samples/bunny-damaged.ts demo/bunny-repaired.mp4 --overwrite
	@echo "Play demo/bunny-repaired.mp4 beside samples/bunny-damaged.ts."

test: $(VENV)/installed-dev
	$(PYTEST) -m "not slow"

test-all: $(VENV)/installed-dev
	$(PYTEST)

# The oldest declared version of each dependency but torch, whose wheels are too large to install twice.
test-minimum: $(VENV)/installed-dev
	rm -rf $(MINIMUM)
	$(BIN)/pip install --quiet --no-compile --target $(MINIMUM) \
	    $$(sed -nE '/^dependencies/,/^]/{/torch/d; s/^ +"(.+)>=([0-9.]+).*/\1==\2/p}' pyproject.toml)
	PYTHONPATH=$(CURDIR)/$(MINIMUM) $(BIN)/pytest $(MINIMUM_TESTS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(VENV)/installed-dev
	$(BIN)/python benchmarks/speed.py

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) ".[dev]"
	touch $@
