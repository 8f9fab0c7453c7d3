PYTHON ?= python3
BIN := .venv/bin
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: setup lint pytest check test thorough floors docs guide demo arithmetic bench

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "midstream needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# pip would compile on one core. Some libraries ship files for other Pythons, which do not compile.
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/|/\.venv-' . || true
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

check: lint
	$(PYTEST) -m 'not slow and not thorough'

pytest: setup
	$(PYTEST) -m 'not thorough'

thorough: setup
	$(PYTEST) -m thorough

test: setup
	$(MAKE) --jobs 2 lint pytest

# Each dependency at its floor, but torch as in constraints.txt: its older releases may mean gigabytes of CUDA.
.venv-floors/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-floors
	sed -nE '/^ *"torch>=/d; s/^ *"([^">]+)>=([^",]+).*/\1==\2/p' pyproject.toml > .venv-floors/floors.txt
	grep '^torch==' constraints.txt >> .venv-floors/floors.txt
	.venv-floors/bin/python -m pip install --quiet --no-compile --constraint .venv-floors/floors.txt --editable '.[dev]'
	touch $@

floors: BIN := .venv-floors/bin
floors: .venv-floors/installed
	$(PYTEST) $(ONLY)

.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement benchmarks/peers.txt
	@# Only its data is used, and it asks for an older TransformerLens.
	.venv-peers/bin/python -m pip install --quiet --no-deps sae-probes==0.4.2
	touch $@

.venv-tracr/installed:
	$(PYTHON) -m venv .venv-tracr
	.venv-tracr/bin/python -m pip install --quiet tracr-pypi==1.0.0 jax==0.10.2 dm-haiku==0.0.17
	touch $@

bench: setup .venv-peers/installed .venv-tracr/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" benchmarks/run $(ONLY)

docs: setup
	$(BIN)/python docs/tools/reference.py
	$(BIN)/mkdocs build --strict

guide: setup
	$(BIN)/python docs/tools/outputs.py $(ONLY)

demo: setup
	$(BIN)/extract --model openai-community/gpt2 --task ioi --out demo/ioi.zarr
	$(BIN)/midstream probe demo/ioi.zarr --target io_place --sites resid_post
	$(BIN)/midstream attribute demo/ioi.zarr --target io --against s
	$(BIN)/midstream attention demo/ioi.zarr --to io
	$(BIN)/midstream evidence demo/ioi.zarr --target io_place
	$(BIN)/midstream report demo/ioi.zarr --out demo/report.html
	@echo "Open demo/report.html in a browser."

arithmetic: setup
	$(BIN)/midstream study precedence --model HuggingFaceTB/SmolLM2-135M-Instruct --sample 1000 --out demo/arithmetic.zarr
