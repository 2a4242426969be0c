name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    container:
      image: python:${{ matrix.python }}-bookworm
      # The tests make namespaces and overlay mounts, which cannot sit on the container's own overlay.
      options: --privileged --volume /tmp
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
