name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Lint, types and all tests
        run: sudo env "PATH=$PATH" PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu bash .ci/run
