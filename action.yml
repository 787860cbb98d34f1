name: Sandfleet
description: Run a script on the checkout in a microVM of your fleet
inputs:
  run:
    description: The script. It runs in /bin/sh, and stops at the first command that fails.
    required: true
  url:
    description: The server. By default, the runner's own settings apply.
  token:
    description: A token with the role submit. The job does not get it.
  template:
    description: The image to run in. By default, code.
  checkout:
    description: The working tree to copy in, as DIR[:PATH], or none. By default "." unless `from` is given.
  env:
    description: Variables, one a line, as NAME=VALUE, or NAME to copy the step's own.
  artifacts:
    description: Files, folders or globs to keep, one a line.
  out:
    description: The folder that the artifacts are downloaded to.
    default: out
  timeout:
    description: Running time, such as 30m. By default, 10m.
  after:
    description: What becomes of the VM, which is destroy, freeze or freeze-on-failure.
  from:
    description: The id of a job that ended frozen, or of a snapshot, to start from.
  flags:
    description: Further flags of `sandfleet run`, one a line, such as --memory=2G.
outputs:
  id:
    description: The job's id, for the `from` of a later stage.
    value: ${{ steps.report.outputs.id }}
runs:
  using: composite
  steps:
    - id: install
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/infra/action/install"
      env:
        STAGE_URL: ${{ inputs.url }}
    # The runner signals only the step's own process, hence exec.
    - shell: bash
      run: exec bash "$GITHUB_ACTION_PATH/infra/action/run"
      env:
        STAGE_PROGRAM: ${{ steps.install.outputs.program }}
        STAGE_ID_FILE: ${{ steps.install.outputs.id-file }}
        STAGE_RUN: ${{ inputs.run }}
        STAGE_URL: ${{ inputs.url }}
        STAGE_TOKEN: ${{ inputs.token }}
        STAGE_TEMPLATE: ${{ inputs.template }}
        STAGE_CHECKOUT: ${{ inputs.checkout }}
        STAGE_ENV: ${{ inputs.env }}
        STAGE_ARTIFACTS: ${{ inputs.artifacts }}
        STAGE_OUT: ${{ inputs.out }}
        STAGE_TIMEOUT: ${{ inputs.timeout }}
        STAGE_AFTER: ${{ inputs.after }}
        STAGE_FROM: ${{ inputs.from }}
        STAGE_FLAGS: ${{ inputs.flags }}
    - id: report
      if: always() && steps.install.outputs.id-file
      shell: bash
      run: echo "id=$(cat "$STAGE_ID_FILE")" >> "$GITHUB_OUTPUT"
      env:
        STAGE_ID_FILE: ${{ steps.install.outputs.id-file }}
