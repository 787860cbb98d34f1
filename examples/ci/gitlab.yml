# Save as .gitlab-ci.yml. Set the CI/CD variables SANDFLEET_URL, SANDFLEET_TOKEN (masked), and
# SANDFLEET_SOURCE, which is what pip installs: git+URL@COMMIT#subdirectory=client with this repository's address.
# The first two stages are one job of the fleet each, and the third runs a whole pipeline. Keep what you need.
stages: [build, test, pipeline]

variables:
  GROUP: $CI_PROJECT_PATH/$CI_COMMIT_REF_NAME  # a new push to the branch cancels the jobs of the push before

default:
  image: python:3.13
  interruptible: true
  before_script:
    - command -v sandfleet || pip install --quiet "$SANDFLEET_SOURCE"

build:
  stage: build
  variables:
    GIT_DEPTH: "0"  # all of the history
  script:
    - >-
      sandfleet run --checkout . --git-history all --group "$GROUP/build" --supersede
      --cache "pip-$(sha256sum requirements.txt | cut -c -16):~/.cache/pip:fallback=pip-" --packages pypi
      --after freeze --id-file build.id -c 'git describe --tags --always && pip install -r requirements.txt'
  artifacts:
    paths: [build.id]

test:
  stage: test
  variables:
    GIT_STRATEGY: none  # the frozen VM has the checkout
  script:
    - >-
      sandfleet run --from "$(cat build.id)" --group "$GROUP/test" --supersede
      --artifact report.txt --out out -c 'python3 -m unittest 2> report.txt'
  artifacts:
    when: always
    paths: [out]

pipeline:
  stage: pipeline
  needs: []
  script:
    - sandfleet batch pipeline.yaml --group "$GROUP/pipeline" --supersede --out results.jsonl --artifacts out
  artifacts:
    when: always
    paths: [results.jsonl, out]
