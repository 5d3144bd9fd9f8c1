# Builds the wheel of each system on that system, runs the tests against it, and compares the systems' bits.
name: wheels

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: wheels-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pipx run cibuildwheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: wheelhouse/*.whl

      # The wheel was built for 3.11, so this also tries the stable ABI.
      - run: python -m pip install "$(echo wheelhouse/*.whl)[test]"
      - run: python tests/bits.py | tr -d '\r' > ${{ matrix.os }}.txt
      - uses: actions/upload-artifact@v4
        with:
          name: bits-${{ matrix.os }}
          path: ${{ matrix.os }}.txt
      - name: Build the C runtime, with MSVC on Windows
        run: |
          python -m pip install ziglang
          tensorkiln runtime -o build/kiln
          cmake -S build/kiln -B build/c -DPython_ROOT_DIR="$pythonLocation"
          cmake --build build/c --config Release
          "$(find build/c -type f \( -name kiln-run -o -name kiln-run.exe \))" --help
      - run: pytest -n auto

  same-bits:
    needs: wheel
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: bits-*
          merge-multiple: true
      - run: diff --from-file ubuntu-24.04.txt ./*.txt

  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install '.[test,lint,cuda]'
      - run: bash .ci/lint
