# A GitHub Actions workflow that fails if release.yaml makes the model wrong or slow.
name: optpipe gate
on: [pull_request, workflow_dispatch]
permissions:
  contents: read

jobs:
  gate:
    # Use the kind of GPU that you deploy on. In a public repository, keep forks off this runner.
    runs-on: [self-hosted, gpu]
    timeout-minutes: 30
    env:
      MIN_SPEEDUP: "1.2"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install your pinned libraries, with optpipe among them
        run: pip install -r requirements.txt
      - name: Gate
        run: >-
          optpipe run --profile release.yaml --check --strict --min-speedup $MIN_SPEEDUP
          --out gate-run --json > gate.json
      - name: Report
        if: ${{ !cancelled() && hashFiles('gate-run/run.json') != '' }}
        run: optpipe report gate-run --out report.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: optpipe-gate
          path: |
            gate.json
            report.html
