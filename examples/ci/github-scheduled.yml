# Save as .github/workflows/nnperf-scheduled.yml. It finds slowdowns that were each too small to fail a pull request.
# It compares the default branch with its last tag, or with its baselines if it has no tag, and bisects each failure.
name: Model performance over time
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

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
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12" # The version that recorded the baselines, if you have any.
      - run: pip install -r requirements.txt
      - name: Check
        id: check
        run: |
          if tag=$(git describe --tags --abbrev=0 HEAD^); then old="--nnperf-against=$tag"; else old=--nnperf; fi
          pytest "$old" --nnperf-install-old-packages=true --nnperf-report=nnperf.html
      - name: Bisect each failure
        if: ${{ failure() && steps.check.outcome == 'failure' }}
        # With no tag, the search starts at the first commit that had a baseline.
        run: |
          good=$(git describe --tags --abbrev=0 HEAD^) || good=$(git log --format=%H -- baselines | tail -n 1)
          python -c "import json; print(*json.load(open('.pytest_cache/v/cache/lastfailed')), sep='\n')" > failed.txt
          while IFS= read -r test; do
            nnperf bisect "$test" --good "$good" --install-old-packages=true --format=markdown < /dev/null || true
          done < failed.txt | tee -a "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: nnperf
          path: nnperf.html
