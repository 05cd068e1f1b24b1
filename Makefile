# Each target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu gpu-laws notebooks reference

demo: .venv/has-demo
	$(BIN)/python -m hooklib.demo --plot demo.png

test: .venv/has-test
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -n 2 --dist loadgroup

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/adapters.py
	$(BIN)/python benchmarks/dispatch.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/kills.py
	$(BIN)/python benchmarks/breaks.py
	$(BIN)/python benchmarks/resumes.py
	$(BIN)/python benchmarks/best.py
	$(BIN)/python benchmarks/saving.py
	$(BIN)/python benchmarks/recovery.py

notebooks: .venv/has-test
	$(BIN)/jupyter-execute --inplace notebooks/*.ipynb

reference: .venv/has-test
	$(BIN)/python tests/reference.py > docs/reference.md

# Uses $(PYTHON) as it is and installs nothing: it needs a CUDA build of torch, pytest, and hooklib's dependencies.
gpu:
	$(PYTHON) -m pytest -q -m cuda tests/train/test_cuda.py tests/train/test_devices.py tests/adapters/test_mixed_precision.py
	PYTHONPATH=. $(PYTHON) benchmarks/gpu.py

# Likewise, but it needs the extra `test` too.
gpu-laws:
	LAWS_DEVICE=cuda $(PYTHON) -m pytest -q -n 4 tests/laws tests/ranks/test_ranks.py -k '(laws and not store) or generated_jobs'

.venv/has-torch: constraints.txt
	$(PYTHON) -c 'import sys; sys.exit("hooklib needs Python 3.11 or later: make PYTHON=python3.11" * (sys.version_info < (3, 11)) or 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt $$(grep '^torch==' constraints.txt)
	touch $@

.venv/has-%: .venv/has-torch pyproject.toml
	$(BIN)/pip install -q -c constraints.txt -e '.[$*]'
	touch $@
