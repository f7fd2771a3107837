PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OUT ?= out
DATA ?= data
ENGINE ?= auto
CONDA ?= micromamba
FROM_CONDA_FORGE = $(CONDA) create --quiet --yes --override-channels --channel conda-forge --prefix
HAS_JAVA = "$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version 2>&1 | grep -qE 'version "(1[7-9]|[2-9][0-9])'
ON_TWO_CORES = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: help install java demo paper test test-long test-slow test-sparks archive lint docs kafka live-demo bench bench-more bench-live clean

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 14

install: $(VENV)/.installed ## Create the virtual environment

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q banditlib
	touch $@

java:
	@$(HAS_JAVA) || { \
		echo "Spark needs Java 17 or later. Install it with:"; \
		if [ "$$(uname)" = Darwin ]; then echo "  brew install openjdk@17"; \
		else echo "  sudo apt-get install -y default-jre-headless"; fi; exit 1; }

demo: install ## Generate a synthetic log, replay it on Spark and print the CTR ratios
	rm -rf $(OUT)/demo
	$(BIN)/banditlib generate $(OUT)/demo/log --events 2000000 --days 2
	@if $(HAS_JAVA); then engine=spark; else engine=embedded; \
		echo "Java 17 or later is missing, so the demo runs on the embedded engine and not on Spark."; fi; \
	set -x; $(BIN)/banditlib replay $(OUT)/demo/log --out $(OUT)/demo/run --config conf/demo.toml --engine $$engine

paper: java install ## Run the paper's experiments, on the real sets that DATA holds in lastfm/, delicious/ and yahoo/
	@set -e; for name in synthetic lastfm delicious yahoo yahoo-pretraining clicks; do \
		folder="$(DATA)/$${name%-*}"; \
		if [ -d "$$folder" ]; then set -- --data "$$folder"; else set --; fi; \
		case $$#,$$name in \
			0,lastfm | 0,delicious) echo "Skipping $$name: $$folder is missing (see docs/paper.md)"; continue;; \
			0,yahoo*) echo "Using a generated log for $$name: $$folder is missing (see docs/paper.md)";; \
		esac; \
		$(BIN)/banditlib experiment conf/paper/$$name.toml --out "$(OUT)/paper/$$name" "$$@"; \
	done

test: java install ## Run the tests
	$(ON_TWO_CORES)

test-long: java install ## Repeat on Spark the tests that either engine can run, and run the longest others
	$(ON_TWO_CORES) -m 'long and not slow'

test-slow: java install $(VENV)/seaweedfs ## Run the fault suite, on S3 and a standalone cluster too, and install the package
	$(BIN)/pytest -m slow

test-sparks: java install $(VENV)/seaweedfs ## Run the main jobs on Spark 4.0, 4.1 and 4.2, and compare their tables
	$(BIN)/pytest -m sparks

$(VENV)/seaweedfs: | $(VENV)/.installed
	$(FROM_CONDA_FORGE) $(abspath $@) seaweedfs

# The cluster brings its own PySpark. CONDA may also be conda or mamba.
archive: ## Pack Python, banditlib and its dependencies for spark-submit --archives
	rm -rf "$(OUT)/env"
	$(FROM_CONDA_FORGE) "$(abspath $(OUT))/env" pip python=$$($(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')
	"$(OUT)/env/bin/python" -s -m pip install --quiet .
	"$(OUT)/env/bin/python" -s -m pip uninstall --quiet --yes pyspark py4j
	tar -c -C "$(OUT)/env" . | gzip -1 > "$(OUT)/banditlib-env.tar.gz"
	rm -rf "$(OUT)/env"

lint: install ## Run ruff on all code, mypy on the source, and check the layers of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install ## Write the reference's tables of settings, columns, findings and keys from the code
	$(BIN)/python -m tests.manual.reference

kafka: java install ## Fetch a Kafka broker and run it on 127.0.0.1:9092
	$(BIN)/python -m tests.live.broker

live-demo: install $(if $(KAFKA)$(filter spark,$(ENGINE)),java) ## Serve simulated visitors, learn, and report the A/B test; try ENGINE=spark or KAFKA=127.0.0.1:9092
	$(BIN)/python examples/live_demo.py $(OUT) --engine $(ENGINE) $(if $(KAFKA),--kafka $(KAFKA))

bench: java install ## Measure the README's speeds: replays, a campaign, compiling and the live job; and the choices' quality
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python benchmarks/small.py $(OUT)/bench
	$(BIN)/python benchmarks/full.py $(OUT)/bench --part against_peer --part sweep --part quality
	$(BIN)/python benchmarks/campaign.py $(OUT)/bench
	$(BIN)/python benchmarks/compile_time.py --policy hlinucb-pooled --policy hlinucb
	set -e; for name in live_speed partitions serve peer_ctr; do $(BIN)/python benchmarks/$$name.py; done
	$(BIN)/python benchmarks/closed_loop.py worlds

bench-more: java install ## Measure other kinds of log, further cores, verdicts and late rewards
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python benchmarks/full.py $(OUT)/bench --part cores
	set -e; for name in breakdown habits duplicates questions dsjson; do $(BIN)/python benchmarks/$$name.py $(OUT)/bench; done
	$(BIN)/python benchmarks/closed_loop.py rewards speed
	$(BIN)/python benchmarks/verdicts.py
	$(BIN)/python benchmarks/loop.py --policy hlinucb --instructions

bench-live: java install ## Measure the live job and the service as they age and grow
	$(BIN)/python benchmarks/service_soak.py
	set -e; for part in soak attribution million executors; do $(BIN)/python benchmarks/live.py $$part; done

clean: ## Remove generated logs and runs
	rm -rf $(OUT)
