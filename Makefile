# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# `make test TESTS=test-all` adds JAX, Paddle and the tests that download models.
TESTS ?= test
# `short` makes sanitize, check-dist, check-kernels and test-python quicker, and CI uses it.
FORM ?= full
# The releases that `make test-torch` tries, such as `TORCH='2.6 2.9'`.
TORCH ?= lowest newest
LOWEST_TORCH := 2.4.0
# The release that `make test-python` tries: a conda package, such as `python=3.13`.
OTHER_PYTHON ?= python
# How long `make fuzz` gives each parser, in seconds.
FUZZ_SECONDS ?= 60

# Tests start many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# With an NVIDIA driver: its CUDA major version, 12 or 13.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \(1[23]\).*/\1/p')
GPU_EXTRA := $(if $(CUDA),cu$(CUDA))
GPU_PEER := $(if $(CUDA),cupy-cuda$(CUDA)x)
WORKERS ?= auto
PARALLEL := --numprocesses $(WORKERS) --maxprocesses 4 --dist loadfile
DUMPS := tests/data/dumps
GOLDENS := tests/data/calibrated
comma := ,
COMPILED := $(shell find src -name '*.pyx' -o -name '*.pxd' -o -name '*.[ch]' -o -name '*.cmake')
# The build and cython-lint start other programs of the environment by name.
IN_VENV := PATH="$(abspath $(BIN)):$$PATH"
IN_CONDA := $(IN_VENV) tests/installation/in_conda
INSTALL := $(IN_VENV) python -m pip install --quiet --no-build-isolation

.PHONY: demo test test-long test-torch test-python test-oldest-transformers
.PHONY: sanitize fuzz bench verdicts docs lint check-dist check-kernels clean
.PRECIOUS: $(VENV)/with-%

demo: $(VENV)/built
	@printf '\n=== A saved audit of llama-server, with a wrong rope base and chat template ===\n\n'
	@cat tests/data/audit/report.txt
	$(BIN)/python examples/demo.py
	@printf '\n=== A bfloat16 port that lost a bias ===\n\n'
	$(BIN)/tenspan diff $(DUMPS)/float32.safetensors $(DUMPS)/bfloat16_missing_bias.safetensors; test $$? = 1
	@printf '\n=== The top 10 log-probs of a correct bfloat16 engine ===\n\n'
	$(BIN)/tenspan verify $(GOLDENS)/golden $(GOLDENS)/bf16 --policy bf16
	@printf '\n=== The same engine with a rope base that is ten times off ===\n\n'
	$(BIN)/tenspan verify $(GOLDENS)/golden $(GOLDENS)/rope_base --policy bf16; test $$? = 1

test: $(VENV)/with-$(TESTS)
ifeq ($(CUDA),)
	$(BIN)/python -m pytest $(PARALLEL) $(PYTEST_FLAGS)
else
	@# Tests that need the GPU to themselves run afterwards. Status 5 says that none was selected.
	$(BIN)/python -m pytest $(PARALLEL) -m 'not exclusive' $(PYTEST_FLAGS); shared=$$?; \
	$(BIN)/python -m pytest -m exclusive $(PYTEST_FLAGS); \
	case $$shared$$? in 00 | 05 | 50) ;; *) exit 1 ;; esac
endif

# Random inputs in place of seeded ones, and many more of them.
test-long: override PYTEST_FLAGS += --hypothesis-profile long
test-long: test

TORCH_TESTS := $(addprefix tests/,interop/test_torch.py interop/test_dlpack.py core/test_deleters.py \
    core/test_dtypes_and_devices.py ops/test_resize.py distributed testing/diffing/test_trace.py)
test-torch: $(addprefix test-torch-,$(TORCH))

test-torch-%: $(VENV)/built
	$(IN_CONDA) '$(call torch_packages,$(subst lowest,$(LOWEST_TORCH),$*))' $(TORCH_TESTS) $(PYTEST_FLAGS)

# An old torch has no build for a new Python, so a numbered release gets the lowest Python.
torch_packages = $(if $(filter newest,$1),pytorch=*=cpu*,pytorch=$1.*=cpu* python=3.11)

CORE_TESTS := $(addprefix tests/,core memory interop io $(if $(filter full,$(FORM)),ops cli)) \
    --ignore tests/interop/test_other_frameworks.py
test-python: $(VENV)/tools
	$(IN_CONDA) '$(OTHER_PYTHON)' $(CORE_TESTS) $(PYTEST_FLAGS)

# The newer huggingface_hub's pytest plugin cannot load beside the older package.
test-oldest-transformers: $(VENV)/with-test-all $(VENV)/transformers-4.56
	PYTHONPATH=$(abspath $(VENV))/transformers-4.56 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	    $(BIN)/python -m pytest -m heavy tests/testing/reference tests/cli/test_record_command.py \
	    -k 'not as_noisy or Gemma2 or Bloom' $(PYTEST_FLAGS)

$(VENV)/transformers-4.56: | $(VENV)/tools
	$(BIN)/python -m pip install --quiet --no-deps --target $@ transformers==4.56.0 \
	    'huggingface_hub<1' 'tokenizers==0.22.*' requests urllib3 charset_normalizer

sanitize: $(VENV)/with-test
	$(IN_VENV) tests/sanitizers/run $(FORM) $(PYTEST_FLAGS)

fuzz: $(VENV)/with-fuzz
	$(BIN)/python -m fuzz $(ONLY) --seconds $(FUZZ_SECONDS)

bench: $(VENV)/with-bench $(if $(CUDA),$(VENV)/with-bench-gpu)
	$(BIN)/python -m benchmarks $(ONLY) --save build/bench/results.json
	$(BIN)/python -m benchmarks.chart build/bench/results.json

# It needs llama.cpp's bin folder on PATH, and resumes from build/verdicts.
verdicts: $(VENV)/with-verdicts
	$(BIN)/python -m benchmarks.verdicts $(VERDICTS_FLAGS)
	$(BIN)/python -m benchmarks.verdicts.serving
	$(BIN)/python -m benchmarks.verdicts.layers

docs: $(VENV)/with-docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs
	@echo "Open build/docs/index.html"

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(IN_VENV) cython-lint $(filter %.pyx %.pxd,$(COMPILED))
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml --allowlist .ci/stubtest-allowlist \
	    $(subst /,.,$(patsubst src/%.pyi,%,$(shell find src -name '*.pyi')))
	$(BIN)/lint-imports

# TRY_PYTHON names another interpreter, for the builds from the sdist and from git.
check-dist: $(VENV)/with-test $(VENV)/with-dist
	$(IN_VENV) python -m pytest tests/installation $(if $(filter short,$(FORM)),-m 'not heavy') $(PYTEST_FLAGS)

# Compiles the planners' kernels for every GPU, with the CUDA extra's NVRTC and then with 12.8.
CHECK_KERNELS = KERNEL_BUILDS=$(FORM) $(BIN)/python -m pytest tests/cuda/test_kernel_builds.py $(PYTEST_FLAGS)
check-kernels: $(VENV)/with-test $(VENV)/with-$(or $(GPU_EXTRA),cu13) $(VENV)/nvrtc-12.8
	$(CHECK_KERNELS)
	NVRTC_VERSION=12.8 PYTHONPATH=$(abspath $(VENV))/nvrtc-12.8 $(CHECK_KERNELS)

$(VENV)/nvrtc-12.8: | $(VENV)/tools
	$(BIN)/python -m pip install --quiet --no-deps --target $@ 'cuda-bindings==12.8.*' 'nvidia-cuda-nvrtc-cu12==12.8.*'

clean:
	rm -rf $(VENV) build

# The build tools stay in the environment, so that a rebuild compiles only what changed.
$(VENV)/tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], "cmake", "ninja", sep="\n")' > $@.txt
	$(BIN)/python -m pip install --quiet -r $@.txt
	mv $@.txt $@

$(VENV)/built: $(VENV)/tools CMakeLists.txt tools/translate.py $(COMPILED)
	$(INSTALL) -e '.$(if $(CUDA),[$(GPU_EXTRA)])'
	touch $@

# One extra, or several with commas between them.
$(VENV)/with-%: $(VENV)/tools | $(VENV)/built
	$(INSTALL) -e '.[$*$(if $(CUDA),$(comma)$(GPU_EXTRA))]' $(GPU_PEER)
	touch $@ $(addprefix $(VENV)/with-,$(subst $(comma), ,$*))
