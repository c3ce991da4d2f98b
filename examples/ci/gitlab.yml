# Save as .gitlab-ci.yml. Two shards run side by side, and a last job merges their reports.
workflow:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"

stages: [test, report]

default:
  image: python:3.12
  before_script:
    - pip install -r requirements.txt

variables:
  ORT_DISABLE_TELEMETRY: "1"
  GIT_DEPTH: "0" # For the merge base, and for a call's old code.

nnperf:
  stage: test
  parallel:
    matrix:
      - SHARD: [vision, text]
  cache: # Old packages, and whatever `prepare` has fetched.
    key: nnperf-$SHARD
    paths: [.nnperf-cache]
    when: always
  script:
    - git fetch origin "+$CI_MERGE_REQUEST_TARGET_BRANCH_NAME:refs/remotes/origin/$CI_MERGE_REQUEST_TARGET_BRANCH_NAME"
    # The label nnperf-accept accepts every regression. Run a new pipeline after adding it.
    - case ",$CI_MERGE_REQUEST_LABELS," in *,nnperf-accept,*) export PYTEST_ADDOPTS="$PYTEST_ADDOPTS --nnperf-accept=*";; esac
    - >-
      pytest "tests/$SHARD" --nnperf-against="origin/$CI_MERGE_REQUEST_TARGET_BRANCH_NAME"
      --nnperf-install-old-packages=true --nnperf-cache-dir=.nnperf-cache
      --nnperf-report="nnperf-$SHARD.json" --junitxml="junit-$SHARD.xml"
  artifacts:
    when: always
    paths: [nnperf-*.json]
    reports:
      junit: junit-*.xml

nnperf-report:
  stage: report
  when: always
  script:
    - nnperf report nnperf-*.json --output nnperf.html
  artifacts:
    when: always
    expose_as: Model performance
    paths: [nnperf.html]
