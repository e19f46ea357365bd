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
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: tests, cuda: 1, command: .ci/run }
          - { name: pytorch-versions, cuda: 0, command: make test-torch }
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

  wheel:
    name: wheel-${{ matrix.machine }}
    runs-on: ${{ matrix.runner }}
    # Debian 12. A wheel built on the runner itself would need glibc 2.38, which Ubuntu 22.04 lacks.
    container: python:3.11-bookworm
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { machine: x86_64, runner: ubuntu-24.04, cuda: 1 }
          - { machine: aarch64, runner: ubuntu-24.04-arm, cuda: 0 }
    env:
      PYCONV_CUDA: ${{ matrix.cuda }}
    steps:
      - uses: actions/checkout@v5
      - run: make wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.machine }}
          path: dist/
          if-no-files-found: error
