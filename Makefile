# Each target sets up what it needs in .venv, from the versions pinned in requirements/.
PYTHON ?= python3
BIN := .venv/bin
OLD := .venv-4.55/bin
PIP := -m pip install --quiet --disable-pip-version-check
PYTEST := -m pytest -q -n 2 --dist loadfile
# torch comes first and alone, so that nothing else gets to choose its build.
TORCH := torch==2.13.0
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
WITH_OPTIMUM_HABANA := $(wildcard tests/*/with_optimum_habana)

.PHONY: demo test test-4.55 lint benchmark

demo: .venv/core
	$(BIN)/optimum-gen generate $(MODEL) --bf16 --use_hpu_graphs --use_chat_template --stream \
		--prompt "Why is the sky blue? Answer in two sentences."

test: .venv/ready
	$(BIN)/python $(PYTEST) $(addprefix --ignore=,$(WITH_OPTIMUM_HABANA))

test-4.55: .venv-4.55/ready
	$(OLD)/python $(PYTEST) tests/models tests/layers tests/engine/test_beam.py tests/engine/test_reread.py $(WITH_OPTIMUM_HABANA)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/benchmark .venv-4.55/ready
	$(BIN)/python scripts/benchmark.py $(SECTIONS)

.venv/core: pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) $(TORCH)
	$(BIN)/python $(PIP) -c requirements/dev.txt -e .
	touch $@

.venv/ready: .venv/core
	$(BIN)/python $(PIP) -c requirements/dev.txt -e '.[dev,deepspeed,fp8,eval,serve,peft]'
	touch $@

# Built from source, so that llama.cpp uses this CPU's vector units.
.venv/benchmark: .venv/ready requirements/benchmark.txt
	$(BIN)/python $(PIP) -c requirements/dev.txt -r requirements/benchmark.txt --no-binary llama-cpp-python
	touch $@

.venv-4.55/ready: pyproject.toml requirements/transformers-4.55.txt
	$(PYTHON) -m venv .venv-4.55
	$(OLD)/python $(PIP) $(TORCH)
	$(OLD)/python $(PIP) -c requirements/transformers-4.55.txt -e '.[deepspeed,optimum-habana]' pytest pytest-xdist hypothesis
	touch $@
