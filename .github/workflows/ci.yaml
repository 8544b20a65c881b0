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

  newest-python:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14" # the newest that every dependency has wheels for
      - run: make test

  other-systems:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install --editable ".[test]"
      - run: finetune demo --trainer.accelerator cpu
      # What depends on the system. Much of the rest of the suite sends POSIX signals, or starts ranks.
      - run: >-
          pytest --numprocesses 2 tests/test_platforms.py tests/test_formats.py tests/test_released_interface.py
          tests/test_nothing_is_lost.py tests/cache/test_cache.py tests/data/test_decoding.py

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
        target: [test-slow, test-oldest, test-installs, test-docker]
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # a shallow clone cannot be installed from by its URL
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }} BUILD_OPTIONS="--build-arg TORCH=cpu"
