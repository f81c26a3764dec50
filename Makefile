PYTHON ?= python3
BIN := .venv/bin

# Only for builds of torch that bring no Triton: a CUDA build pins its own.
TRITON := triton==3.6.0

PIP_OPTIONS ?=
INSTALL := $(BIN)/pip install --quiet $(PIP_OPTIONS)

# Named after the pins' contents, so that a newer timestamp alone installs nothing.
PINNED := .venv/.pinned-$(firstword $(shell echo $(TRITON) | cat - requirements.txt | cksum))
INSTALLED := .venv/.installed

NEWEST := .venv-newest
# Libraries that are no dependency, but change the models that optpipe is given.
NEIGHBOURS := kernels torchao bitsandbytes gguf
# The tests that lean most on other libraries. All of them would take too long a second time.
NEWEST_TESTS := test_versions families/test_matrix transforms/quantize/test_foreign_weights \
	transforms/decode/test_generation families/test_decoder transforms/decode/test_midway \
	transforms/decode/test_unusual_calls \
	transforms/compile/test_blocks transforms/parallel/test_parallel kernels/test_kernels \
	transforms/quantize/test_quantized_use transforms/quantize/test_quantized_writes \
	transforms/experts/test_fused transforms/quantize/test_experts \
	runtime/test_lora runs/media/test_run_lora runs/media/test_video \
	loading/test_loading loading/test_loading_formats \
	loading/test_export loading/test_quantizing loading/test_single_file \
	loading/test_text_loading runs/batch/test_row_file runs/text/test_text_runs cli/test_cli

.PHONY: demo test sweep test-newest lint setup setup-newest

demo: setup
	$(BIN)/optpipe run --profile dit_fast.yaml --steps 25
	$(BIN)/optpipe diff

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

sweep: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal -m sweep

# The tests are copied, so that the only optpipe they can import is the wheel's.
test-newest: setup-newest
	mkdir $(NEWEST)/checks
	cp -r tests docs profiles pyproject.toml $(NEWEST)/checks
	cd $(NEWEST)/checks && OMP_NUM_THREADS=1 ../bin/python -m pytest -n 2 --dist worksteal \
		$(NEWEST_TESTS:%=tests/%.py)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

setup: $(INSTALLED)

# What a user's `pip install` gets today, except that torch keeps its pin.
setup-newest: setup
	$(PYTHON) -m venv --clear $(NEWEST)
	$(BIN)/python -m hatchling build --target wheel --directory $(NEWEST)
	$(NEWEST)/bin/pip install --quiet $(PIP_OPTIONS) "$$(echo $(NEWEST)/*.whl)[dev,video]" \
		$$(grep '^torch==' requirements.txt) $(NEIGHBOURS)
	$(NEWEST)/bin/pip list --format freeze | xargs

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "optpipe needs Python 3.11 or newer. Name one: make PYTHON=python3.11" >&2; exit 1; }
	$(PYTHON) -m venv .venv

# pip uses one core, so two share the pins. The next pass adds what they missed and what torch needs.
$(PINNED): | $(BIN)/pip
	rm -f .venv/.pinned-*
	-grep -v '^#' requirements.txt | sort -fr | xargs -n 20 -P 2 $(INSTALL) --no-deps
	$(INSTALL) -r requirements.txt
	if [ "$$(uname -s)" = Linux ] && ! $(BIN)/pip show torch | grep -q '^Requires:.*triton'; then \
		$(INSTALL) $(TRITON); \
	fi
	touch $@

$(INSTALLED): $(PINNED) pyproject.toml
	$(INSTALL) --no-deps --no-build-isolation --editable .
	touch $@
