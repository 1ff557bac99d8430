name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  ci:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    # The test cluster needs Debian's packages, and network namespaces.
    container:
      image: python:3.11-bookworm
      options: --privileged --init --shm-size=2g
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Lint, types and all tests
        run: bash .ci/run

  long:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    container:
      image: python:3.11-bookworm
      options: --privileged --init --shm-size=2g
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - name: Training to convergence, and real time limits
        run: bash .ci/run test-long

  newest-torch:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: The quick tests, with torch unpinned
        run: sed -i '/^torch==/d' constraints.txt && make test
