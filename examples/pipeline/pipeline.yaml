# sandfleet batch examples/pipeline/pipeline.yaml --out results.jsonl --artifacts out
- name: build
  command: make
  inputs:
    - {source: project, path: .}
  after: freeze

# Each shard starts in a copy of the build's VM, so nothing is built or copied again.
- {name: test-0, from: build, command: ./shard 0 4, artifacts: results}
- {name: test-1, from: build, command: ./shard 1 4, artifacts: results}
- {name: test-2, from: build, command: ./shard 2 4, artifacts: results}
- {name: test-3, from: build, command: ./shard 3 4, artifacts: results}

- name: report
  template: base
  when: always
  inputs:
    - job://test-0/results
    - job://test-1/results
    - job://test-2/results
    - job://test-3/results
  command: sort -k2n results/* | tee report.txt
  artifacts: report.txt

- name: on-failure
  template: base
  when: failure
  needs: [test-0, test-1, test-2, test-3]
  command: echo "the build or a test has failed"
