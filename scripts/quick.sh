#!/usr/bin/env bash
# Builds only the core library, for one instruction set and one GPU, in build/quick, and runs pytest
# on it with the installed bindings. Arguments go to pytest; with none, it only builds. PYCONV_ISA
# picks the instruction set, and PYCONV_GPU the card, such as sm_80 or compute_75, or "none".
set -euo pipefail
cd "$(dirname "$0")/.."
isa=${PYCONV_ISA:-$([ "$(uname -m)" = x86_64 ] && echo avx2 || echo baseline)}
gpu=${PYCONV_GPU:-sm_90}
work=build/quick/$isa-$gpu

[ -f "$work/build.ninja" ] || cmake -S . -B "$work" -G Ninja --log-level=ERROR \
  -DCMAKE_BUILD_TYPE=Release -DPYCONV_PYTHON=OFF -DPYCONV_INSTRUCTION_SETS="$isa" \
  -DPYCONV_CUDA="$([ "$gpu" = none ] && echo OFF || echo ON)" -DPYCONV_GPU_CODE="$gpu"
cmake --build "$work"
# The bindings take the library that is already loaded.
[ $# -eq 0 ] || LD_PRELOAD=$PWD/$work/libpyconv.so pytest "$@"
