# Save as .github/workflows/nnperf.yml. The step summary and the annotations need no set-up.
# For a comment on the pull request, add github-comment.yml beside it.
name: Model performance
on: pull_request

permissions:
  contents: read

jobs:
  nnperf:
    runs-on: ubuntu-latest
    env:
      ORT_DISABLE_TELEMETRY: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
          fetch-depth: 0 # For the merge base, and for a call's old code.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12" # The version that recorded the baselines.
      - run: pip install -r requirements.txt
      - uses: actions/cache@v5 # Old packages, and whatever `prepare` has fetched.
        with:
          path: ~/.cache/pytest-nnperf
          key: nnperf-${{ runner.os }}-${{ hashFiles('baselines/**') }}
          restore-keys: nnperf-${{ runner.os }}-
      - run: >-
          pytest --nnperf --nnperf-against="origin/$GITHUB_BASE_REF" --nnperf-fail-on=unmeasured
          --nnperf-install-old-packages=true
          --nnperf-report=nnperf.md --nnperf-report=nnperf.html
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: nnperf
          path: |
            nnperf.md
            nnperf.html
