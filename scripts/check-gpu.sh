#!/usr/bin/env bash
# The whole GPU check, for a machine that has one: the tests, random calls, compute-sanitizer on
# small cases of every algorithm, and the benchmark. pyconv must be installed, with its test extra.
set -euo pipefail
cd "$(dirname "$0")/.."

pytest -q -k cuda --require-gpu --huge --numprocesses=8 --dist=worksteal
pytest -q --require-gpu --huge tests/planner/test_memory.py::test_filling_the_gpu  # it must run alone
python tests/fuzz.py --device cuda --count 10000
sanitize() {
  seq 0 12 | xargs -P 13 -I{} compute-sanitizer --error-exitcode 1 --tool "$1" \
    python scripts/small_cases.py --shares 13 --share {} "${@:2}"
}
sanitize memcheck
# The other two tools cannot follow cuBLAS, so the algorithm that calls it is left out.
sanitize racecheck --without gemm
sanitize initcheck --without gemm
python benchmarks/run.py --device cuda "$@"
