# The runners have no GPU, so the CUDA code is compiled and planned, but its kernels do not run.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: true

jobs:
  build:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: tests, runner: ubuntu-24.04, cuda: 1, command: .ci/run }
          - { name: pytorch-versions, runner: ubuntu-24.04, cuda: 0, command: make test-torch }
          - { name: wheel-x86_64, runner: ubuntu-24.04, cuda: 1, command: make wheel }
          - { name: wheel-aarch64, runner: ubuntu-24.04-arm, cuda: 0, command: make wheel }
    env:
      PYCONV_CUDA: ${{ matrix.cuda }}
      # PyTorch without its gigabytes of CUDA libraries.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: ${{ matrix.command }}
      - uses: actions/upload-artifact@v4
        if: startsWith(matrix.name, 'wheel')
        with:
          name: ${{ matrix.name }}
          path: dist/
          if-no-files-found: error
