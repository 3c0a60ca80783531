# Each target first installs what it needs: packages, and a .venv. ARGS is passed on, as in
#   make run ARGS='--kernel ~/linux --topology virtio'

export PYTHON ?= python3
BIN := .venv/bin
INSTALL := host-tools/install-packages
SERIES := 5.10 6.1 6.12 latest
PROPOSALS := zc-notification splice-pair splice-pair-direct
FULL := test-tools test-released test-built $(PROPOSALS:%=test-%)

.PHONY: run test test-full $(FULL) test-hosts lint bench mutation mutants quick-faults exports docs
.PHONY: venv for-run for-build for-test for-full for-bench
.NOTPARALLEL:

run: for-run
	$(BIN)/zcbed run $(ARGS)

test: for-test lint
	$(BIN)/pytest host-tools/tests -q -m 'not slow' -n 2 --durations=10
	$(BIN)/zcbed run

test-full: test $(FULL)

test-tools: for-full
	$(BIN)/pytest host-tools/tests -q -m slow $(ARGS)

test-released: for-run
	$(BIN)/zcbed run --slow
	for series in $(filter-out 6.12,$(SERIES)); do \
		$(BIN)/zcbed run --kernel debian:$$series || exit; \
	done

test-built: for-full
	$(BIN)/zcbed run --kernel debian-source:6.12
	$(BIN)/zcbed run --kernel debian-source:6.12 --profile debug

$(PROPOSALS:%=test-%): test-%: for-full
	$(BIN)/zcbed run --kernel debian-source:6.12 --patch $*
	$(BIN)/zcbed run --kernel debian-source:6.12 --patch $* --profile debug
	$(BIN)/zcbed race --kernel debian-source:6.12 --patch $*
	$(BIN)/zcbed run --kernel debian-source:latest --patch $* --profile debug --slow proposals

test-hosts: for-run
	@$(INSTALL) hosts
	$(BIN)/python benchmarks/hosts.py $(ARGS)

lint: for-run .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python docs/promises.py --check
	gcc -O2 -Wall -Wextra -Werror -static -pthread -o .venv/agent vm/agent/*.c
	gcc -O2 -Wall -Wextra -Werror -static -o .venv/watcher vm/watcher/*.c
	for api in 1 7; do for plugin in vm/qemu/*.c; do \
		gcc -O2 -Wall -Wextra -Werror -shared -fPIC -DAPI_VERSION=$$api -o .venv/plugin.so \
			$$plugin || exit; \
	done; done

bench: for-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

mutation: for-build
	@$(INSTALL) bpf
	$(BIN)/python benchmarks/mutation.py $(ARGS)

mutants: for-build .venv/has-dev
	$(BIN)/python benchmarks/mutate.py $(ARGS)

quick-faults: for-build
	$(BIN)/python benchmarks/quick.py $(ARGS)

exports: for-build
	$(BIN)/python benchmarks/exports.py $(ARGS)

docs: for-run
	$(BIN)/python docs/promises.py

for-run: venv
	@$(INSTALL) run

for-build: venv
	@$(INSTALL) run build

for-test: venv
	@$(INSTALL) run build test

for-full: for-test .venv/has-dev
	@$(INSTALL) arm64 bpf test-full

for-bench: venv
	@$(INSTALL) run build bpf bench

venv: .venv/has-zcbed

.venv/has-zcbed: pyproject.toml
	@$(INSTALL) venv
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/has-dev: .venv/has-zcbed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@
