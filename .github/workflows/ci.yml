# Calls the stages of .ci/run. This workflow has not run yet.
name: ci
on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 4 * * 1" # new releases of dask and xarray come without a commit here

permissions:
  contents: read

jobs:
  stage:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        stages: [tests demo, lowest]
        include:
          - { os: ubuntu-latest, stages: lint docs }
          - { os: ubuntu-latest, stages: old newest }
          - { os: ubuntu-latest, stages: extras, container: "debian:bookworm" }
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - shell: bash
        run: |
          uv python install 3.11 3.13 3.14
          export NEWEST_PYTHON=$(uv python find 3.14)
          OLD_PYTHON=$(uv python find 3.11) NEW_PYTHON=$(uv python find 3.13) .ci/run ${{ matrix.stages }}
