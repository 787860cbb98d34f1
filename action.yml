name: Sandfleet
description: Run a script on the checkout, or a whole pipeline, in microVMs of your fleet
inputs:
  run:
    description: The script. It runs in /bin/sh, and stops at the first command that fails.
  pipeline:
    description: In place of `run`, a file of jobs for `sandfleet batch`. The other inputs apply to each of its jobs.
  url:
    description: The server. By default, the runner's own settings apply.
  token:
    description: A token with the role submit. The job does not get it.
  template:
    description: The image to run in. By default, code.
  checkout:
    description: The working tree to copy in, as DIR[:PATH], or none. By default "." unless `from` or `pipeline` is given.
  git-history:
    description: Gives the checkout a .git with so many commits, or all. The runner's clone must have them.
  cache:
    description: Folders to keep between runs, one a line, as KEY:PATH[:fallback=PREFIX][:save=false]. A fork's run only reads them.
  volumes:
    description: Volumes, one a line, as NAME:PATH[:MODE]. A fork's run can have only the mode read_only.
  group:
    description: One job of a group runs at a time. Each pull request from a fork has groups of its own.
  supersede:
    description: With true, the older jobs of the group are cancelled.
  env:
    description: Variables, one a line, as NAME=VALUE, or NAME to copy the step's own.
  artifacts:
    description: Files, folders or globs to keep, one a line.
  out:
    description: The folder that the artifacts are downloaded to. Each job of a pipeline has a folder in it.
    default: out
  timeout:
    description: Running time, such as 30m. By default, 10m.
  after:
    description: What becomes of the VM, which is destroy, freeze or freeze-on-failure.
  from:
    description: The id of a job that ended frozen, or of a snapshot, to start from.
  flags:
    description: Further flags of `sandfleet run` or `sandfleet batch`, one a line, such as --memory=2G.
outputs:
  id:
    description: The job's id, for the `from` of a later stage.
    value: ${{ steps.report.outputs.id }}
  results:
    description: For a pipeline, the file with each job's result as a line of JSON.
    value: ${{ steps.report.outputs.results }}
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
        STAGE_PIPELINE: ${{ inputs.pipeline }}
        STAGE_URL: ${{ inputs.url }}
        STAGE_TOKEN: ${{ inputs.token }}
        STAGE_TEMPLATE: ${{ inputs.template }}
        STAGE_CHECKOUT: ${{ inputs.checkout }}
        STAGE_GIT_HISTORY: ${{ inputs.git-history }}
        STAGE_CACHE: ${{ inputs.cache }}
        STAGE_VOLUMES: ${{ inputs.volumes }}
        STAGE_GROUP: ${{ inputs.group }}
        STAGE_SUPERSEDE: ${{ inputs.supersede }}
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
      run: |
        results=$STAGE_ID_FILE.jsonl
        [[ -f $results ]] || results=
        printf 'id=%s\nresults=%s\n' "$(cat "$STAGE_ID_FILE")" "$results" >> "$GITHUB_OUTPUT"
      env:
        STAGE_ID_FILE: ${{ steps.install.outputs.id-file }}
