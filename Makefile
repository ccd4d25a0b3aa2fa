# Each target sets up what it needs. PYTHON and EXTRAS override what is detected.
PYTHON ?= $(shell for p in python3.12 python3.13 python3.14 python3; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$p && break; done)
EXTRAS ?= dev$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)
PEER_PYTHON ?= $(shell python3.11 -c '' 2>/dev/null && echo python3.11 || echo $(PYTHON))

.PHONY: demo test test-slow lint docs setup compile-check peer reference

demo: setup
	.venv/bin/python -m jaxllm.train --config=configs/distill.py

# The tests' models are tiny, so optimising their machine code takes longer than running it.
test: export XLA_FLAGS = --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true \
	--xla_cpu_parallel_codegen_split_count=1
test: setup
	.venv/bin/python -m pytest -q -n 2 --dist worksteal

test-slow: setup
	.venv/bin/python -m pytest -q -m slow

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

docs: setup
	.venv/bin/python docs/make_settings.py > docs/settings.md

setup: .venv/installed

compile-check: .venv-cuda/installed
	.venv-cuda/bin/python -m benchmarks.compile_check

peer: .venv-peer/installed

reference: peer
	.venv-peer/bin/python tests/reference/make.py
	.venv-peer/bin/python tests/reference/make_recipes.py
	.venv-peer/bin/python tests/reference/make_evaluation.py

.venv-cuda/installed: EXTRAS = cuda
.venv/installed .venv-cuda/installed: pyproject.toml requirements.txt
	@test -n "$(PYTHON)" || { echo "jaxllm needs Python 3.12 or later on the PATH." >&2; exit 1; }
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q uv
	$(@D)/bin/uv pip install -q --compile-bytecode -p $(@D) -c requirements.txt -e '.[$(EXTRAS)]'
	touch $@

.venv-peer/installed: benchmarks/requirements.txt
	$(PEER_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -r $<
	touch $@
