# Save as .github/workflows/nnperf.yml. The step summary and the annotations need no set-up.
name: Model performance
on: pull_request

permissions:
  contents: read
  pull-requests: write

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
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - run: pytest --nnperf --nnperf-against="origin/$GITHUB_BASE_REF" --nnperf-report=nnperf.md --nnperf-report=nnperf.html
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: nnperf
          path: nnperf.html
      - name: Comment on the pull request
        # A pull request from a fork has no token that may write.
        if: ${{ !cancelled() && hashFiles('nnperf.md') != '' && !github.event.pull_request.head.repo.fork }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
          MARKER: <!-- nnperf -->
        # Every workflow comments under the same name, so ours is found by its marker.
        run: |
          { echo "$MARKER"; cat nnperf.md; } > comment.md
          comments="repos/$GITHUB_REPOSITORY/issues/$NUMBER/comments"
          ours='.[] | select(.user.type == "Bot" and (.body | startswith(env.MARKER))) | .id'
          id=$(gh api --paginate "$comments" --jq "$ours" | tail -n 1)
          if [ -n "$id" ]; then
            gh api --silent --method PATCH "repos/$GITHUB_REPOSITORY/issues/comments/$id" -F body=@comment.md
          else
            gh api --silent "$comments" -F body=@comment.md
          fi
