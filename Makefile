# RUN= prefixes each command that may use a GPU, and ARGS= is appended to it.
PYTHON ?= python3
VENV ?= .venv
CUDA_VENV ?= .venv-cuda
RUN ?=
ARGS ?=
# The extra that brings CuPy: cuda12, cuda13, or empty for none. By default the driver is asked.
CUDA ?= $(shell $(PYTHON) optim_gpu/driver.py)

PY = $(VENV)/bin/python

.PHONY: demo test test-cuda bench docs stubs lint integration sanitize gpu-check cupy

demo: $(VENV)/has-demo cupy
	$(RUN) $(PY) examples/digits.py $(ARGS)

test: $(VENV)/has-test cupy
	$(RUN) $(PY) -m pytest -n auto --maxprocesses 8 $(ARGS)

test-cuda:
	$(MAKE) --silent VENV=$(CUDA_VENV) $(CUDA_VENV)/has-test-cuda
	$(RUN) $(CUDA_VENV)/bin/python -m pytest -n auto --maxprocesses 8 -m '(cuda_torch or timm) and not card' tests/torch $(ARGS)

bench: $(VENV)/has-bench cupy
	$(RUN) $(PY) -m bench $(ARGS)

lint: $(VENV)/has-lint
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy --strict
	$(VENV)/bin/lint-imports --no-cache

# For type checkers, editors and the site, after a change to a rule's options or docstring.
stubs: $(VENV)/has-test
	$(PY) -m tools.stubs

# The site is build/site/index.html.
docs: $(VENV)/has-docs
	rm -rf build/pages && mkdir -p build/pages
	tar -c --exclude=__pycache__ README.md CHANGELOG.md docs examples bench/results kernels/rules optim_gpu/rules | tar -x -C build/pages
	$(PY) -m mkdocs build --strict

integration: $(VENV)/has-integration
	$(PY) -m pytest -m integration tests/integration $(ARGS)

# Python itself is not instrumented, so the runtime is preloaded and its leaks are not reported.
SANITIZERS = -g -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: $(VENV)/has-test
	CXX='g++ $(SANITIZERS)' LD_PRELOAD=$$(g++ -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 \
	  $(PY) -m pytest -n auto --maxprocesses 8 --capture=sys -k native -m 'not slow and not exhaustive' \
	  tests/plan tests/backends/test_native_layouts.py tests/backends/test_sizes.py tests/rules/test_margins.py \
	  tests/formats/test_formats.py tests/engine/test_norm.py tests/engine/test_whole_step.py $(ARGS)

# Installs nothing, so that it runs on a borrowed machine without a network. ARGS=--help lists the parts.
gpu-check:
	$(RUN) $(if $(wildcard $(PY)),$(PY),$(PYTHON)) -m bench.gpu_check $(ARGS)

$(PY):
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(PY)
	$(PY) -m pip install --quiet --disable-pip-version-check --no-compile --editable '.[$*]'
	@touch $@

# Apart from the other extras, since torch may pin another CUDA than the driver needs.
cupy: | $(PY)
	@$(if $(CUDA),$(MAKE) --silent $(CUDA:%=$(VENV)/has-%))
