# Every target sets up what it needs in .venv. Python 3.11 or later is the only prerequisite.

NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c '$(NEW_ENOUGH)' 2>/dev/null && echo $$p && break; done)
WORKERS ?= 2
BIN := $(CURDIR)/.venv/bin

# The workers already fill the cores.
export OPENBLAS_NUM_THREADS ?= 1
# Tests start many processes, and each would compile attnc's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full test-vllm lint format clean

demo: .venv/has-attnc
	"$(BIN)/python" examples/demo.py

test: .venv/has-test
	"$(BIN)/lit" --succinct lit_tests
	"$(BIN)/pytest" -n $(WORKERS)

test-full: .venv/has-test
	"$(BIN)/lit" --succinct lit_tests
	"$(BIN)/pytest" -n $(WORKERS) -m ""

test-vllm: .venv/has-test .venv/has-vllm
	PYTHONPATH="$(CURDIR)/.venv/vllm" "$(BIN)/pytest" -m "" tests/vllm

lint: .venv/has-lint
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" -p attnc
	"$(BIN)/lint-imports" --no-cache

format: .venv/has-lint
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .

clean:
	rm -rf .venv build dist attnc.egg-info

.venv/pyvenv.cfg:
	@test -n "$(PYTHON)" || { echo "attnc needs Python 3.11 or later: make PYTHON=/path/to/python" >&2; exit 1; }
	$(PYTHON) -m venv .venv || { rm -f $@; exit 1; }

.venv/has-attnc: pyproject.toml | .venv/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

# In two steps, so that the tests' Triton replaces the one that a CUDA build of PyTorch brings.
.venv/has-test: pyproject.toml | .venv/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check --editable ".[test-frameworks]"
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --editable ".[test]"
	touch $@ .venv/has-attnc

# Apart, and with only what its classes import: all that it asks for is several gigabytes of CUDA libraries.
.venv/has-vllm: tests/vllm/requirements.txt | .venv/pyvenv.cfg
	rm -rf .venv/vllm
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check --no-deps --target .venv/vllm -r $<
	touch $@

.venv/has-%: pyproject.toml | .venv/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@ .venv/has-attnc
