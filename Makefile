# Each target makes the environment that it needs. `make test PYTHON=python3.13 VENV=.venv-3.13` uses another Python.
PYTHON ?= python3
VENV ?= .venv
# The torch release that the tests are known to pass on. Users may have any that the extra allows.
TORCH ?= torch==2.13.0
EXTRAS = dev,torch,jax,tensorflow,genai,webgpu
SOFTWARE_VULKAN ?= $(wildcard /usr/lib/chromium/vk_swiftshader_icd.json)
export ORT_DISABLE_TELEMETRY = 1
# Packages are installed without bytecode, so what is used is compiled once, and not in each of hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

# Installing, linting and the smaller runs each use one core, so they share the machine.
MAKEFLAGS += --jobs=4 --output-sync=target

.PHONY: demo test lint test-examples test-suite test-frameworks test-webgpu test-openvino test-oldest test-oldest-genai
.PHONY: test-quick test-quick-suite test-quick-torch test-gpu test-windows

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: test-frameworks test-suite lint test-examples test-webgpu test-openvino test-oldest-genai

# The models are unchanged, so their times are only reported, and one run of each is enough.
# The packages here may be newer than the recorded ones, and a new file in examples/ or in the plugin replays the pipeline.
test-examples: $(VENV)/ready
	$(VENV)/bin/pytest examples --nnperf --nnperf-device=cpu --nnperf-fail-on=stale --nnperf-allow-unmeasured=true --nnperf-runs=1 --nnperf-warmup=1
	$(VENV)/bin/pytest examples/pipeline --nnperf --nnperf-time-budget=1s --nnperf-fail-on=stale --nnperf-allow-unmeasured=true

test-suite: $(VENV)/ready
	$(VENV)/bin/pytest -n 2 --dist=worksteal -rs -m "not frameworks"

# Importing torch and TensorFlow takes ten seconds, so one process runs all the tests that need them.
test-frameworks: $(VENV)/ready
	$(VENV)/bin/pytest -rs -m frameworks

test-quick: test-quick-suite test-quick-torch

test-quick-suite: $(VENV)/ready
	$(VENV)/bin/pytest -n 2 --dist=worksteal -rs -m "not frameworks and not slow"

test-quick-torch: $(VENV)/ready
	$(VENV)/bin/pytest -rs -m "frameworks and not slow" tests/calls

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# Only onnxruntime-webgpu reports device times per op. It takes the place of onnxruntime, so it lives apart.
# The suite has run the whole gate on WebGPU already.
ifeq ($(SOFTWARE_VULKAN)$(VK_ICD_FILENAMES)$(NNPERF_NO_SKIPS),)
test-webgpu:
	@echo "Skipping the tests on onnxruntime-webgpu: no Vulkan driver. Install chromium-common and libvulkan1."
else
test-webgpu: .venv-webgpu/ready
	.venv-webgpu/bin/pytest -rs tests/runtime/test_accelerators.py -k "not whole_gate"
endif

# A real provider that compiles, installed as the manual says. The second install must leave it in place.
ifeq ($(shell uname -sm),Linux x86_64)
test-openvino: .venv-openvino/ready
	.venv-openvino/bin/pytest -rs tests/runtime/test_openvino.py
else
test-openvino:
	@echo "Skipping the tests on onnxruntime-openvino: they are for Linux on x86-64."
endif

# It uses the given Python as it is, since the builds of torch, Triton, JAX and CuPy must suit the machine's driver.
GPU_RESULTS ?= .benchmarks/gpu
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'make test-gpu needs a CUDA GPU, and torch for it'"
	$(PYTHON) -m pytest -rs tests/gpu tests/runtime/test_accelerators.py -k "not webgpu"
	$(PYTHON) -m benchmarks.gpu $(GPU_RESULTS) edits
	$(PYTHON) -m benchmarks.gpu $(GPU_RESULTS) alarms

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/pytest -n 2

# CPython for Windows, under Wine, with no git. It needs `wine` and `micromamba`. Wine's server is ended with the tests.
# Its output goes through a pipe, because that Python does not start if it is redirected to a file.
WINDOWS = .venv-windows
WINDOWS_TESTS ?= tests/core tests/calls/test_without_git.py
test-windows: SHELL = bash
test-windows: export WINEPREFIX = $(abspath $(WINDOWS))/wine
test-windows: export WINEDEBUG = -all
test-windows: $(WINDOWS)/ready
	set -o pipefail; trap 'wineserver --kill || true' EXIT; \
		wine $(WINDOWS)/python/python.exe -m pytest -rs $(WINDOWS_TESTS) </dev/null 2>&1 | cat

# That release needs a newer onnxruntime than our oldest, so it runs in the main environment.
test-oldest-genai: $(VENV)/oldest-genai
	PYTHONPATH=$(abspath $<) $(VENV)/bin/pytest -rs tests/generation/test_gate.py -k "each_kind and genai"

$(VENV)/oldest-genai: $(VENV)/ready
	$(VENV)/bin/pip install --quiet --no-compile --no-deps --upgrade --target $@ onnxruntime-genai==0.12.2
	touch $@

COMMA = ,
define environment
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile $(1)
endef

.venv-demo/ready: pyproject.toml
	$(call environment,-e .)
	touch $@

$(VENV)/ready: pyproject.toml
	$(call environment,$(TORCH) -e '.[$(EXTRAS)]')
	touch $@

.venv-webgpu/ready: pyproject.toml
	$(call environment,-e .)
	$(@D)/bin/pip uninstall --quiet --yes onnxruntime
	$(@D)/bin/pip install --quiet onnxruntime-webgpu
	touch $@

.venv-openvino/ready: pyproject.toml
	$(call environment,-e . onnxruntime-openvino==1.24.1)
	$(@D)/bin/pip install --quiet --no-compile --force-reinstall --no-deps onnxruntime-openvino==1.24.1
	$(@D)/bin/pip install --quiet --no-compile -e .
	$(@D)/bin/pip check
	touch $@

.venv-oldest/ready: pyproject.toml
	$(call environment,onnxruntime==1.20.1 onnx==1.17.0 torch==2.8.0 -e '.[dev$(COMMA)torch]')
	touch $@

# Wine 8 lacks functions that later releases of numpy and rpds-py call. pip installs this machine's conditional
# requirements, so pytest's for Windows is named. The tests import the package from the working tree.
$(WINDOWS)/ready: SITE = $(WINDOWS)/python/Lib/site-packages
$(WINDOWS)/ready: pyproject.toml
	rm -rf $(WINDOWS)
	$(PYTHON) -m venv $(WINDOWS)/pip
	CONDA_OVERRIDE_WIN=10 micromamba create --quiet --yes --prefix $(abspath $(WINDOWS))/python --platform win-64 \
		--override-channels --channel conda-forge python=3.11
	rm -rf $(WINDOWS)/python/lib  # It has only pip's packages, and Wine could take it for Lib.
	$(WINDOWS)/pip/bin/pip install --quiet --no-compile --upgrade --target $(SITE) --platform win_amd64 --python-version 3.11 \
		--only-binary :all: -e . 'pytest>=9.2' colorama 'numpy==1.26.*' rpds-py==0.18.0
	touch $@
