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
          fetch-depth: 0  # For the base, and for the pages' charts of the figures.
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
        env:  # On a pull request, HEAD is a merge whose first parent is the base.
          BASE: ${{ github.event_name == 'push' && github.event.before || 'HEAD^1' }}
        run: |
          rm -f build/gate.json
          base=$(git rev-parse --quiet --verify "$BASE^{commit}" || true)  # A first or forced push has none.
          doit gate ${base:+"base=$base"}
          jq -e .passed build/gate.json  # A dodo.py that exits early would leave no report.

      - name: Save stages and verdicts
        if: ${{ !cancelled() && steps.store.outcome == 'success' }}
        uses: actions/cache/save@v4
        with:
          path: cache/store
          key: ${{ steps.store.outputs.cache-primary-key }}

      - name: Keep the reports
        id: reports
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: gate
          path: |
            build/gate.*
            build/*.report.html

      - name: Summary
        if: ${{ !cancelled() && hashFiles('build/gate.md') != '' }}
        env:
          REPORTS: ${{ steps.reports.outputs.artifact-url }}
        run: |  # The file's own links lead to the pages beside it, which only the artifact has.
          sed "s|^Reports: .*|[Download each target's page]($REPORTS)|" build/gate.md >> "$GITHUB_STEP_SUMMARY"
