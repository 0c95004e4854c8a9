PYTHON ?= $(shell command -v python3.15 || echo python3)

.PHONY: test

test: .venv/ready
	.venv/bin/python grade.py

.venv/ready: pyproject.toml constraints.txt
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 15))" || \
		{ echo "Install Python 3.15, from python.org or with 'uv python install 3.15'."; exit 1; }
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --only-binary :all: --constraint constraints.txt --editable .
	touch $@
