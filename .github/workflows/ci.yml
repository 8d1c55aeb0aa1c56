name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The runners have no GPU, so NCCL and NVLS are the simulator's here.
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: all checks
            command: .ci/run
          - name: thread sanitizer
            command: ./run test --config=tsan
          # .ci/run has time for 50 seeds, and a race may show in one of thousands.
          - name: fault campaign
            command: ./run campaign 5000 --jobs=12
          # Also part of .ci/run. On its own it answers sooner, and keeps its reports.
          - name: leak check
            command: ./run leak-check --reports=leak-reports
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: ~/.cache/cohort
          key: toolchain-${{ matrix.name }}-${{ hashFiles('third_party/*.yml') }}
      - run: ${{ matrix.command }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && matrix.name == 'leak check' }}
        with:
          name: leak-reports
          path: leak-reports
