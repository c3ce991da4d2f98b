# Save as .github/workflows/nnperf-comment.yml on the default branch. It posts the report of github.yml as a comment.
# A run for a fork's pull request has no token that may write. This one has, so it runs none of the pull request's code,
# and uses the report only as the text of the comment.
name: Model performance comment
on:
  workflow_run:
    workflows: [Model performance]
    types: [completed]

permissions:
  actions: read
  pull-requests: write

jobs:
  comment:
    if: ${{ github.event.workflow_run.event == 'pull_request' && github.event.workflow_run.conclusion != 'cancelled' }}
    runs-on: ubuntu-latest
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
      RUN_ID: ${{ github.event.workflow_run.id }}
      HEAD_SHA: ${{ github.event.workflow_run.head_sha }}
      HEAD_BRANCH: ${{ github.event.workflow_run.head_repository.owner.login }}:${{ github.event.workflow_run.head_branch }}
      MARKER: <!-- nnperf -->
    steps:
      # The event lists no pull request for a fork, so it is found by its branch and its commit.
      # Every workflow comments under the same name, so ours is found by its marker.
      - run: |
          gh run download "$RUN_ID" --name nnperf --dir report || exit 0
          [ -f report/nnperf.md ] && [ ! -L report/nnperf.md ] || exit 0
          { echo "$MARKER"; cat report/nnperf.md; } > comment.md
          current='.[] | select(.head.sha == env.HEAD_SHA) | .number'
          ours='.[] | select(.user.type == "Bot" and (.body | startswith(env.MARKER))) | .id'
          for number in $(gh api --method GET "repos/$GH_REPO/pulls" -f head="$HEAD_BRANCH" --jq "$current"); do
            comments="repos/$GH_REPO/issues/$number/comments"
            id=$(gh api --paginate "$comments" --jq "$ours" | tail -n 1)
            if [ -n "$id" ]; then
              gh api --silent --method PATCH "repos/$GH_REPO/issues/comments/$id" -F body=@comment.md
            else
              gh api --silent "$comments" -F body=@comment.md
            fi
          done
