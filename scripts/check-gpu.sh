#!/usr/bin/env bash
# The whole GPU check, for a machine that has one: the tests, then compute-sanitizer on small cases
# of every algorithm, then the benchmark. pyconv must be installed, with its test extra.
set -euo pipefail
cd "$(dirname "$0")/.."

pytest -q -k cuda --require-gpu --huge --numprocesses=8 --dist=worksteal
for tool in memcheck racecheck initcheck; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 python scripts/small_cases.py
done
python benchmarks/run.py --device cuda "$@"
