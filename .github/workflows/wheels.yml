name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - { architecture: x86_64, runner: ubuntu-24.04 }
          - { architecture: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v7
      # Its settings are in pyproject.toml. It fails if a wheel lacks the C core.
      - uses: pypa/cibuildwheel@v4.3.5
        env:
          CIBW_ARCHS: ${{ matrix.architecture }}
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.architecture }}
          path: wheelhouse/*.whl
