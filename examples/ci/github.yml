# Save as .github/workflows/nnperf.yml. It compares each pull request with its merge base, and needs no baseline.
# The step summary and the annotations need no set-up. For a comment on the pull request, add github-comment.yml.
name: Model performance
on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]
  # A merge queue sees no labels. If you use one, accept a regression with a commit trailer, `Nnperf-Accept: PATTERN`.
  # A queue that squashes must keep the commits' messages, or the trailer must end the pull request's description.
  merge_group:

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
          fetch-depth: 0 # For the merge base.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - uses: actions/cache@v5 # Old packages, and whatever `prepare` has fetched.
        with:
          path: ~/.cache/pytest-nnperf
          key: nnperf-${{ runner.os }}-${{ hashFiles('requirements.txt') }}
          restore-keys: nnperf-${{ runner.os }}-
      - env:
          # A merge queue has no GITHUB_BASE_REF.
          BASE: ${{ github.event.merge_group.base_sha || format('origin/{0}', github.base_ref) }}
          # The label nnperf-accept accepts every regression of a pull request.
          ACCEPT: ${{ contains(github.event.pull_request.labels.*.name, 'nnperf-accept') && '*' || '' }}
        run: >-
          pytest --nnperf-against="$BASE" ${ACCEPT:+"--nnperf-accept=$ACCEPT"}
          --nnperf-install-old-packages=true
          --nnperf-report=nnperf.md --nnperf-report=nnperf.html
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: nnperf
          path: |
            nnperf.md
            nnperf.html
