# Builds the files of a release as artifacts. It uploads nothing to an index.
name: Wheels

on: workflow_dispatch

permissions:
  contents: read

jobs:
  portable:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # With the tags.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install nox
      - run: nox -s release
      - uses: actions/upload-artifact@v5
        with:
          name: portable
          path: |
            dist/*/*.tar.gz
            dist/*/*-none-any.whl

  compiled:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install "cibuildwheel==4.*"
      - run: cibuildwheel --config-file pyproject.toml --output-dir dist/rl-buffers packages/rl-buffers
      # Its siblings are on no index, so its wheel cannot be tried alone. The bundle's test covers its code.
      - run: cibuildwheel --config-file pyproject.toml --output-dir dist/rl-trainers packages/rl-trainers
        env:
          CIBW_TEST_SKIP: "*"
      - run: cibuildwheel --config-file pyproject.toml --output-dir dist/rl-layers .
      - uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.os }}
          path: dist/*/*.whl
