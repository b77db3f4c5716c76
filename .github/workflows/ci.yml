name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: python:3.12-bookworm # Python 3.11 is Debian's own.
      options: --privileged # The tests of Slurm make a network namespace.
    env:
      TORCH: torch==2.13.0 # The usual index has only the build for GPUs.
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update -qq && apt-get install -y -qq python3.11-venv
      - run: .ci/run
