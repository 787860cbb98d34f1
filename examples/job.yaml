# sandfleet run -f examples/job.yaml --out out
command: [python3, hello.py]
inputs:
  - source: hello # relative to this file
    path: .
artifacts:
  - report.txt
env:
  PYTHONUNBUFFERED: 1
memory: 512M
timeout: 2m
labels:
  example: hello
