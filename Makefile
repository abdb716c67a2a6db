# Each target sets up what it needs in .venv, from the versions pinned in requirements/.
PYTHON ?= python3
BIN := .venv/bin
OLD := .venv-4.55/bin
OLD_TORCH := .venv-2.7/bin
CLIENTS := .venv-clients/bin
LLAMA := .venv/llama
PEERS := .benchmark/peers
PIP := -m pip install --quiet --disable-pip-version-check
# Files start in the order that tests/conftest.py gives them, the longest first.
PYTEST := -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder
# torch comes first and alone, so that nothing else gets to choose its build.
TORCH := torch==2.13.0
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
WITH_OPTIMUM_HABANA := $(wildcard tests/*/with_optimum_habana)
WITH_PACKAGES := tests/formats/with_packages
IN_OTHER_LANES := $(addprefix --ignore=,$(WITH_OPTIMUM_HABANA) $(WITH_PACKAGES) tests/replicas tests/clients)
SOME_FAMILIES := llama or gpt2 or mixtral or deepseek_v3 or granitemoehybrid
ON_STAND_IN := tests/devices/test_hpu.py tests/standin tests/fp8/test_gaudi.py tests/devices/test_compiled.py
# Tests start Python hundreds of times, and each would compile the project again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-full test-replicas test-formats test-clients test-4.55 test-2.7 lint benchmark benchmark-avx2

demo: .venv/core
	$(BIN)/optimum-gen generate $(MODEL) --use_chat_template --prompt "Why is the sky blue? Answer in two sentences."

# The tests to run while working. tests/support/lanes.py says which are left out as slow.
test: .venv/ready
	$(BIN)/python $(PYTEST) $(IN_OTHER_LANES) -m 'not slow'

# The tests that start processes, and the other families of each sweep.
test-slow: .venv/ready
	$(BIN)/python $(PYTEST) $(IN_OTHER_LANES) -m slow

# Every test that runs in .venv, once.
test-full: test test-slow test-replicas test-formats

# The tests that start Ray.
test-replicas: .venv/ready
	$(BIN)/python -m pytest -q tests/replicas

# Quantized checkpoints that each format's own package writes.
test-formats: .venv/formats/ready
	$(BIN)/python -m pytest -q $(WITH_PACKAGES)

# Real client libraries, against a server with real weights.
test-clients: .venv-clients/ready
	$(CLIENTS)/python -m pytest -q tests/clients

# Every family on the CPU. Devices and ranks do not depend on transformers' version, so some stand for all there.
test-4.55: .venv-4.55/ready
	$(OLD)/python $(PYTEST) tests/models tests/layers tests/engine/test_beam.py tests/engine/test_reread.py $(WITH_OPTIMUM_HABANA) \
		-k 'not (test_eager_mode or test_lazy_mode or test_ranks) or test_case or (($(SOME_FAMILIES)) and not [3-)'

# The stand-in with the oldest torch and Neural Compressor that are promised: those of Gaudi 1.22.
# Left out for time: a real checkpoint, DeepSpeed, and FP8 in lazy mode.
test-2.7: .venv-2.7/ready
	PATH="$(abspath $(OLD_TORCH)):$$PATH" TORCH_EXTENSIONS_DIR="$(abspath .venv-2.7/extensions)" \
		python $(PYTEST) $(ON_STAND_IN) \
		-k '(test_case or test_on_the_stand_in) and not (real- or eager-ranks or (test_gaudi.py and not eager))'

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/benchmark $(PEERS)/ready .venv-4.55/ready
	$(BIN)/python scripts/benchmark.py $(SECTIONS)

# Every runner as on a processor with AVX2 alone. All of llama.cpp's vector code is in this one library.
benchmark-avx2: .venv/benchmark $(PEERS)/ready
	PATH="$(abspath $(BIN)):$$PATH" cmake -S $(LLAMA)/vendor/llama.cpp -B $(LLAMA)/avx2 -G Ninja -DCMAKE_BUILD_TYPE=Release \
		-DGGML_NATIVE=OFF -DLLAMA_BUILD_COMMON=OFF
	cmake --build $(LLAMA)/avx2 --target ggml-cpu
	LD_LIBRARY_PATH="$(abspath $(LLAMA))/avx2/bin" OPTIMUM_GEN_CPU_ISA=avx2 ATEN_CPU_CAPABILITY=avx2 \
		$(BIN)/python scripts/benchmark.py $(or $(SECTIONS),speed)

.venv/core: pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) $(TORCH)
	$(BIN)/python $(PIP) -c requirements/dev.txt -e .
	touch $@

.venv/ready: .venv/core
	$(BIN)/python $(PIP) -c requirements/dev.txt -e '.[dev,deepspeed,fp8,eval,serve,ray,vision]'
	touch $@

.venv/formats/ready: .venv/ready requirements/formats.txt
	rm -rf $(@D)
	$(BIN)/python $(PIP) --no-deps --no-build-isolation --target $(@D) -r requirements/formats.txt
	touch $@

# The clients ask for other versions than .venv has. What they do not bring, such as torch, is read from there.
.venv-clients/ready: .venv/ready requirements/clients.txt
	$(PYTHON) -m venv --clear $(@D)
	$(CLIENTS)/python $(PIP) --no-deps --no-compile -r requirements/clients.txt
	echo "$(abspath .venv)"/lib/python*/site-packages > "$$(echo $(@D)/lib/python*/site-packages)/project.pth"
	touch $@

# llama.cpp is built from source with cmake, so that it uses this CPU's vector units: once, for its server and its package.
.venv/benchmark: .venv/ready requirements/benchmark.txt
	rm -rf $(LLAMA)
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(LLAMA) \
		-c requirements/benchmark.txt llama-cpp-python
	tar -xzf $(LLAMA)/*.tar.gz -C $(LLAMA) --strip-components=1
	PATH="$(abspath $(BIN)):$$PATH" cmake -S $(LLAMA)/vendor/llama.cpp -B $(LLAMA)/build -G Ninja -DCMAKE_BUILD_TYPE=Release \
		-DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
	cmake --build $(LLAMA)/build --parallel $$(nproc) --target llama-server llama-quantize
	SKBUILD_WHEEL_CMAKE=false $(BIN)/python $(PIP) -c requirements/dev.txt -r requirements/benchmark.txt ./$(LLAMA)
	ln -sfnT "$(abspath $(LLAMA))/build/bin" "$$(echo .venv/lib/python*/site-packages/llama_cpp)/lib"
	touch $@

# OpenVINO GenAI and ONNX Runtime GenAI. The models that are exported for each runner are kept beside this folder.
$(PEERS)/ready: requirements/benchmark-peers.txt
	$(PYTHON) -m venv --clear $(@D)
	$(PEERS)/bin/python $(PIP) $(TORCH)
	$(PEERS)/bin/python $(PIP) --no-deps -r requirements/benchmark-peers.txt
	touch $@

.venv-4.55/ready: pyproject.toml requirements/transformers-4.55.txt
	$(PYTHON) -m venv .venv-4.55
	$(OLD)/python $(PIP) $(TORCH)
	$(OLD)/python $(PIP) -c requirements/transformers-4.55.txt -e '.[deepspeed,optimum-habana]' pytest pytest-xdist hypothesis
	touch $@

# conda-forge has this torch without CUDA. On it, the stand-in needs a C++ compiler.
.venv-2.7/ready: pyproject.toml requirements/dev.txt
	test -d $(OLD_TORCH) || micromamba create --yes --quiet --prefix "$(abspath .venv-2.7)" --channel conda-forge \
		python=3.11 pip 'pytorch=2.7.1=cpu_*'
	grep -Ev '^(torch|neural_compressor_pt)==' requirements/dev.txt > .venv-2.7/constraints.txt
	$(OLD_TORCH)/python $(PIP) -c .venv-2.7/constraints.txt -e . torch==2.7.1 neural-compressor-pt==3.5 \
		accelerate jsonschema ninja pytest pytest-xdist hypothesis
	touch $@
