PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/.installed
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint docs install benchmark proof compatibility

demo: $(INSTALLED)
	@mkdir -p build && rm -f build/demo.zst
	@echo "Recording examples/two_losses.py on two ranks. It crashes; see build/demo.log."
	@! $(BIN)/tracerec run -o build/demo.zst -- torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node 2 examples/two_losses.py > build/demo.log 2>&1
	@echo; $(BIN)/tracerec analyze build/demo.zst; test $$? -eq 1

test: $(INSTALLED)
	$(BIN)/pip install -q -r requirements/test.txt
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# mypy needs the folders under their import name, which a link gives them.
lint: $(INSTALLED)
	$(BIN)/pip install -q -r requirements/test.txt -r requirements/lint.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && cd "$$folder" && \
		ln -s "$(CURDIR)" tracerec && $(BIN)/mypy --config-file tracerec/pyproject.toml \
		--cache-dir "$(CURDIR)/.mypy_cache" --explicit-package-bases \
		$(addprefix tracerec/,traces recorder replayer analyzers cli)
	$(BIN)/lint-imports

# The tests of the guarantees, with those that take too long for `make test`.
proof: $(INSTALLED)
	$(BIN)/pip install -q -r requirements/test.txt
	THOROUGH=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal tests/recorder tests/cli/test_fuzz.py

# The tests that depend on torch or Python, under other versions. uv finds or fetches that Python.
TORCH ?= 2.13.0
ON_PYTHON ?= 3.11
TESTS ?= tests/recorder tests/replayer tests/analyzers tests/traces tests/compatibility
OTHER := $(CURDIR)/build/python-$(ON_PYTHON)-torch-$(TORCH)
compatibility: $(INSTALLED)
	$(BIN)/pip install -q uv
	$(BIN)/uv venv -q --allow-existing --seed --no-project --python $(ON_PYTHON) $(OTHER)
	$(BIN)/uv pip install -q --compile-bytecode --python $(OTHER) torch==$(TORCH) -e . \
		$$(sed -n '/^torch==/d; s/==.*//p' requirements/base.txt requirements/test.txt)
	$(OTHER)/bin/pytest $(TESTS)

benchmark: $(INSTALLED)
	$(BIN)/pip install -q -r requirements/benchmarks.txt
	$(BIN)/python benchmarks/everything.py

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements/base.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements/base.txt
	$(BIN)/pip install -q --no-deps --no-build-isolation -e .
	touch $@
