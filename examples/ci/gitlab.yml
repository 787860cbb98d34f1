# Save as .gitlab-ci.yml. Set the CI/CD variables SANDFLEET_URL, SANDFLEET_TOKEN (masked), and
# SANDFLEET_SOURCE, which is what pip installs: git+URL@COMMIT#subdirectory=client with this repository's address.
stages: [build, test]

default:
  image: python:3.13
  interruptible: true
  before_script:
    - command -v sandfleet || pip install --quiet "$SANDFLEET_SOURCE"

build:
  stage: build
  script:
    - sandfleet run --checkout . --after freeze --id-file build.id -- python3 -m compileall -q .
  artifacts:
    paths: [build.id]

test:
  stage: test
  variables:
    GIT_STRATEGY: none  # the frozen VM has the checkout
  script:
    - sandfleet run --from "$(cat build.id)" --artifact report.txt --out out -c 'python3 -m unittest 2> report.txt'
  artifacts:
    when: always
    paths: [out]
