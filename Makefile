PYTHON ?= python3
BIN := .venv/bin

# Only for builds of torch that bring no Triton: a CUDA build pins its own.
TRITON := triton==3.6.0

PIP_OPTIONS ?=
INSTALL := $(BIN)/pip install --quiet $(PIP_OPTIONS)

# Named after the pins' contents, so that a newer timestamp alone installs nothing.
PINNED := .venv/.pinned-$(firstword $(shell echo $(TRITON) | cat - requirements.txt | cksum))
INSTALLED := .venv/.installed

.PHONY: demo test lint setup

demo: setup
	$(BIN)/optpipe run --profile dit_fast.yaml --steps 25
	$(BIN)/optpipe diff

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

setup: $(INSTALLED)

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
