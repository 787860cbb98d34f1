# Save as .github/workflows/test.yml, and put this repository's name and a commit in `uses`.
name: test
on: [push]
permissions:
  contents: read
env:
  SANDFLEET_URL: ${{ vars.SANDFLEET_URL }}
jobs:
  # Each step is a job of the fleet. A new push to the branch cancels those of the push before.
  steps:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - id: build
        uses: OWNER/sandfleet@COMMIT
        with:
          token: ${{ secrets.SANDFLEET_TOKEN }}
          group: ${{ github.repository }}/${{ github.ref }}/build
          supersede: true
          git-history: all
          cache: pip-${{ hashFiles('requirements.txt') }}:~/.cache/pip:fallback=pip-
          flags: --packages=pypi
          run: |
            git describe --tags --always
            pip install -r requirements.txt
          after: freeze
      - uses: OWNER/sandfleet@COMMIT
        with:
          token: ${{ secrets.SANDFLEET_TOKEN }}
          group: ${{ github.repository }}/${{ github.ref }}/test
          supersede: true
          from: ${{ steps.build.outputs.id }}
          run: python3 -m unittest 2> report.txt
          artifacts: report.txt
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: steps
          path: out

  # Or one step runs a whole pipeline, whose jobs the fleet orders and runs side by side.
  pipeline:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: OWNER/sandfleet@COMMIT
        with:
          token: ${{ secrets.SANDFLEET_TOKEN }}
          pipeline: pipeline.yaml
          group: ${{ github.repository }}/${{ github.ref }}/pipeline
          supersede: true
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: pipeline
          path: out
