# ENVOY, KUBE_APISERVER, KUBECTL, ETCD and HELM name binaries to use instead of the pinned ones.
PYTHON ?= python3
CARGO_TARGET_DIR ?= target

TOOLS := $(CURDIR)/.tools
WITH_TOOLS := PATH="$(TOOLS)/bin:$$PATH" PYTHONPATH="$(TOOLS)/python"
CONFORMANCE := ../shared/conformance
SUITES := filters validation inputs explain decisions
MESH_NEEDS := the mesh tests need root, the right to make namespaces, nft, ip and curl.
CAN_TEST_MESH := unshare --net --mount --pid --fork --mount-proc \
  sh -c 'nft list ruleset && ip link && curl --version' >/dev/null 2>&1

.PHONY: demo test tools envoy lint cargo-test test-mesh test-mesh-if-possible test-cluster conformance
.NOTPARALLEL:

test: tools lint cargo-test conformance test-mesh-if-possible

demo: envoy
	cargo build --locked --bin rbacd
	$(WITH_TOOLS) $(PYTHON) examples/lab-1/demo.py "$(CARGO_TARGET_DIR)/debug/rbacd"

tools:
	$(PYTHON) tests/install_tools.py "$(TOOLS)"

# Envoy alone, and only if neither $ENVOY nor PATH has one.
envoy:
	$(PYTHON) tests/install_tools.py --envoy-only "$(TOOLS)"

lint: tools
	cargo fmt --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	$(WITH_TOOLS) ruff check
	$(WITH_TOOLS) ruff format --check
	$(WITH_TOOLS) $(PYTHON) -m mypy

cargo-test: tools
	cargo test --workspace --locked

# Pods as network namespaces: capture, injection, the chart and lab 2.
test-mesh: tools
	@$(CAN_TEST_MESH) || { echo "$(MESH_NEEDS)" >&2; exit 1; }
	cargo test --workspace --locked --test mesh -- --ignored

test-mesh-if-possible:
	@if [ "$$CI" = true ] || { $(CAN_TEST_MESH); }; then $(MAKE) test-mesh; \
	else echo "NOT RUN: $(MESH_NEEDS) Run them with: sudo -E env PATH=\"\$$PATH\" make test-mesh"; fi

# The chart and injected Pods under a real kubelet. Needs root, and is no part of `make test`.
# RBACD names a binary for the image, in place of a release build.
test-cluster: tools
	$(if $(RBACD),,cargo build --release --locked --bin rbacd)
	tests/cluster/run "$(or $(RBACD),$(CARGO_TARGET_DIR)/release/rbacd)"

# Every suite runs even after one has failed, so that one run shows all faults.
conformance: tools
ifeq ($(wildcard $(CONFORMANCE)/check),)
	@echo "conformance checks not run: $(CONFORMANCE) does not exist"
else
	cargo build --workspace --locked
	status=0; for suite in $(SUITES); do \
	  $(WITH_TOOLS) $(PYTHON) $(CONFORMANCE)/check $$suite --rbacd "$(CARGO_TARGET_DIR)/debug/rbacd" || status=1; \
	done; exit $$status
endif
