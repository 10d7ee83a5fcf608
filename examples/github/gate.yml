# Copy this to .github/workflows/gate.yml. It expects a requirements.txt that pins ipubuild and its dependencies.
name: gate

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      HF_HUB_DISABLE_TELEMETRY: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2  # On a pull request, HEAD is a merge whose first parent is the base.
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
          cache: pip

      - name: Install
        run: |
          pip install -r requirements.txt
          sudo apt-get update
          sudo apt-get install -y faketime  # Lets repro move the clock of command stages too.

      - name: Keep checkpoints
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: hub-${{ hashFiles('rules/*.toml', 'rules/*.revision.json') }}
          restore-keys: hub-

      - name: Restore stages and verdicts
        id: store
        uses: actions/cache/restore@v4
        with:
          path: cache/store
          key: ipubuild-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: ipubuild-

      - name: Gate
        id: gate
        run: |
          rm -f build/gate.json
          doit gate
          jq -e .passed build/gate.json  # A dodo.py that exits early would leave no report.

      - name: Summary
        if: ${{ !cancelled() && hashFiles('build/gate.md') != '' }}
        run: cat build/gate.md >> "$GITHUB_STEP_SUMMARY"

      - name: Show what the pull request changed
        if: ${{ failure() && steps.gate.outcome == 'failure' && github.event_name == 'pull_request' }}
        run: doit compare base=HEAD^1

      - name: Save stages and verdicts
        if: ${{ !cancelled() && steps.store.outcome == 'success' }}
        uses: actions/cache/save@v4
        with:
          path: cache/store
          key: ${{ steps.store.outputs.cache-primary-key }}

      - name: Keep the reports
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: gate
          path: |
            build/gate.*
            build/*.report.html
            build/compare.json
