name: CI

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # for actionlint
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
      - run: .ci/run

  release:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env: # a runner's disk has room for one CUDA build of torch
      PIP_NO_CACHE_DIR: "1"
      UV_TORCH_BACKEND: cpu
    strategy:
      fail-fast: false
      matrix:
        target: [test-oldest, test-installs, test-docker]
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # a shallow clone cannot be installed from by its URL
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }} BUILD_OPTIONS="--build-arg TORCH=cpu"
