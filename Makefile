PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
MACHINE_PATH := $(PATH)
export PATH := $(BIN):$(PATH)
gpu-check: export PATH := $(MACHINE_PATH)

# Many tests wait on a child process, so one more worker than cores keeps two cores busy.
PYTEST := $(BIN)/pytest -n 3

# Each stamp file records that a set of requirements is installed.
INSTALLED := .venv/.installed
TESTABLE := .venv/.installed-test
LINTABLE := .venv/.installed-lint

.PHONY: demo install test test-slow test-stand-in gpu-wheels gpu-check test-asan snapshots lint docs proof compatibility benchmark

demo: $(INSTALLED)
	@mkdir -p build && rm -f build/demo.zst
	@echo "Recording examples/two_losses.py on two ranks. It crashes; see build/demo.log."
	@! $(BIN)/tracerec run -o build/demo.zst -- torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node 2 examples/two_losses.py > build/demo.log 2>&1
	@echo; $(BIN)/tracerec analyze build/demo.zst; test $$? -eq 1

install: $(TESTABLE) $(LINTABLE)

test: $(TESTABLE)
	$(PYTEST) -m "not slow"

# Installs, libraries, the browser, Dask, launchers, and a share of the mutants and other sweeps.
test-slow: $(TESTABLE)
	$(PYTEST) -m slow

# The GPU tests and the rules' tests, with host memory as the "cuda" device. See docs/gpus.md.
test-stand-in: $(TESTABLE)
	TEST_DEVICE=stand-in $(PYTEST) -m "$(MARKS)" --snapshot-warn-unused tests/gpu tests/analyzers/rules

# What gpu-check needs besides torch, for a machine without a network that has Python ON_PYTHON.
gpu-wheels:
	$(PYTHON) -m pip download -q -d build/wheels --only-binary :all: --python-version $(ON_PYTHON) \
		-r requirements/gpu-check.txt

# Its environment sees the packages of $(PYTHON), torch among them, and changes none of them.
GPU := $(CURDIR)/build/gpu
gpu-check:
	$(PYTHON) -m venv --clear --without-pip $(GPU)
	$(PYTHON) -c "import sys; print(*filter(None, sys.path), sep='\n')" \
		> "$$($(GPU)/bin/python -c "import site; print(site.getsitepackages()[0])")/machine.pth"
	$(GPU)/bin/python -m pip install -q -r requirements/gpu-check.txt \
		$(if $(wildcard build/wheels),--no-index --find-links build/wheels)
	$(GPU)/bin/python -m pip install -q --no-index --no-deps --no-build-isolation -e .
	PATH="$(GPU)/bin:$$PATH" python tests/gpu_check.py

# The C core's tests, against a copy of the package that is built with AddressSanitizer.
ASAN := $(CURDIR)/build/asan
ASAN_TESTS := tests/recorder/tracking tests/recorder/harmless tests/recorder/core/test_cores.py \
	tests/recorder/core/test_ring_buffer.py tests/recorder/core/test_threads.py
test-asan: $(TESTABLE)
	rm -rf $(ASAN) && mkdir -p $(ASAN)/tracerec
	cp -r traces recorder $(ASAN)/tracerec
	$(CC) -shared -fPIC -g -O1 -Wall -Wextra -Werror -fsanitize=address,undefined \
		-fno-sanitize-recover=all -DPy_LIMITED_API=0x030A0000 recorder/core/native/*.c \
		-I$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))") \
		-o $(ASAN)/tracerec/recorder/core/_core.abi3.so
	export PYTHONPATH=$(ASAN) PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) libstdc++.so.6" && \
		$(BIN)/python -c "import tracerec.recorder.core._core as c; assert '/asan/' in c.__file__" && \
		$(BIN)/pytest -n 2 --dist load -m "not slow" -k "not python- and not [python]" $(ASAN_TESTS)

# Rewrites the expected reports. Narrow it with ONLY=tests/analyzers/rules/memory, and read the diff.
ONLY ?= tests/analyzers/rules tests/recorder/probes tests/recorder/tracking
snapshots: $(TESTABLE)
	$(BIN)/pytest --snapshot-update $(ONLY)

# mypy needs the folders under their import name, which a link gives them.
lint: $(LINTABLE)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run -Werror recorder/core/native/*.[ch]
	folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && cd "$$folder" && \
		ln -s "$(CURDIR)" tracerec && $(BIN)/mypy --config-file tracerec/pyproject.toml \
		--cache-dir "$(CURDIR)/.mypy_cache" --explicit-package-bases \
		$(addprefix tracerec/,traces recorder replayer analyzers cli package) && \
		$(BIN)/lint-imports --no-cache tracerec/pyproject.toml

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py

# The tests behind docs/guarantees.md, with many more trials than CI has time for.
proof: $(TESTABLE)
	THOROUGH=1 $(PYTEST) tests/recorder tests/cli/test_fuzz.py tests/analyzers/rules tests/mutation \
		tests/analyzers/engine tests/analyzers/test_parallel_styles.py tests/replayer/engine/folding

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
	$(OTHER)/bin/pytest --snapshot-warn-unused $(TESTS)

benchmark: $(INSTALLED)
	$(BIN)/pip install -q -r requirements/benchmarks.txt
	$(BIN)/python benchmarks/everything.py

$(INSTALLED): pyproject.toml setup.py requirements/base.txt $(wildcard recorder/core/native/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements/base.txt
	$(BIN)/pip install -q --no-deps --no-build-isolation -e .
	touch $@

$(TESTABLE): $(INSTALLED) requirements/test.txt
	$(BIN)/pip install -q -r requirements/test.txt
	touch $@

# mypy reads the types of the libraries that the tests install, such as Dask's.
$(LINTABLE): $(TESTABLE) requirements/lint.txt
	$(BIN)/pip install -q -r requirements/lint.txt
	touch $@
