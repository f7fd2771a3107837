PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OUT ?= out
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: help install java demo test test-slow lint bench clean

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 14

install: java $(VENV)/.installed ## Create the virtual environment and fetch Delta's jars

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python -c 'from banditlib.storage.jars import delta_jars; delta_jars()'
	touch $@

java:
	@"$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version 2>&1 | grep -qE 'version "(1[7-9]|[2-9][0-9])' || { \
		echo "Spark needs Java 17 or later. Install it with:"; \
		if [ "$$(uname)" = Darwin ]; then echo "  brew install openjdk@17"; \
		else echo "  sudo apt-get install -y default-jre-headless"; fi; exit 1; }

demo: install ## Generate a synthetic log, replay it and print the CTR ratios
	rm -rf $(OUT)/demo
	$(BIN)/banditlib generate $(OUT)/demo/log --events 2000000 --days 2
	$(BIN)/banditlib replay $(OUT)/demo/log --out $(OUT)/demo/run --config conf/demo.toml

test: install ## Run the tests
	$(BIN)/pytest

test-slow: install ## Run the tests that start and kill JVMs, and that install the package
	$(BIN)/pytest -m slow

lint: install ## Run ruff on all code and mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean: ## Remove generated logs and runs
	rm -rf $(OUT)
