# Checks the folders policies/ and tests/ on each pull request. It needs no cluster, and no secret.
#
# Set two variables of the repository: RBACD_URL, where you keep the archive of `make dist`, and RBACD_SHA256, its
# checksum from SHA256SUMS. For a mesh that Istio enforces, add `--verdicts istio` to each command.
name: policies

on: pull_request

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      # This is the pull request as merged, so its first parent is the base.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
          persist-credentials: false

      - name: Install rbacd
        env:
          RBACD_URL: ${{ vars.RBACD_URL }}
          RBACD_SHA256: ${{ vars.RBACD_SHA256 }}
        run: |
          cd "$RUNNER_TEMP"
          curl --fail --silent --show-error --location --output rbacd.tar.gz "$RBACD_URL"
          echo "$RBACD_SHA256  rbacd.tar.gz" | sha256sum --check
          mkdir rbacd
          tar --extract --file rbacd.tar.gz --directory rbacd --strip-components 1
          echo "$RUNNER_TEMP/rbacd/bin" >>"$GITHUB_PATH"

      - name: Validate
        run: rbacd validate -f policies

      - name: Test
        run: rbacd test -f policies tests

      # It fails if anyone gains access, or if that cannot be decided. The job's summary says who.
      - name: Diff
        run: |
          git worktree add --quiet --detach "$RUNNER_TEMP/base" HEAD^
          mkdir -p "$RUNNER_TEMP/base/policies"
          rbacd diff "$RUNNER_TEMP/base/policies" policies --fail-on widen -o markdown | tee -a "$GITHUB_STEP_SUMMARY"
