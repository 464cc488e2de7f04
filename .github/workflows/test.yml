name: test

on:
  push:
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # the dependencies have no upper bounds, so look every week

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: make test
        env:
          EWC_NB_EXECUTED: executed
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: executed-notebooks
          path: executed
