#!/usr/bin/env bash
# Builds, tests and benchmarks on a host with an NVIDIA GPU, in the active Python environment. It needs no
# network if that has the peers (torch, transformers, CuPy, cuda.core), Cython, pytest and hypothesis.
#   tests/gpu.sh [install] [test] [programs] [bench]     all four by default
# WHEELS names a folder of wheels to install first, and RESULTS one for the logs and JSON.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
results=${RESULTS:-build/results} steps=" ${*:-install test programs bench} " status=0
mkdir -p "$results"
lock=$(python3 -c 'from tests.benchmarks.harness import LOCK; print(LOCK)')

if [[ $steps == *" install "* ]]; then
    python3 -m pip install --quiet --no-index --no-deps --no-build-isolation ${WHEELS:+"$WHEELS"/*.whl} \
        -e . $(printf -- '-e %s ' plugins/*/) || exit
fi

# in_background NAME COMMAND...: its output goes to a log, whose end is shown afterwards.
jobs=()
in_background() {
    "${@:2}" > "$results/$1.log" 2>&1 &
    jobs+=("$1 $!")
}
# The peer compiles its decode step beside the tests, and the lock keeps its timing until they are over.
[[ $steps == *" test "* ]] && in_background test flock --shared "$lock" python3 -m pytest -q -n 6 --tb=short -rfE --timeout 100
[[ $steps == *" programs "* ]] && in_background programs flock --shared "$lock" python3 -m tests.graph.programs nvidia 10000
[[ $steps == *" bench "* ]] && in_background decode python3 -m tests.benchmarks decode --json "$results/decode.json"
for job in "${jobs[@]}"; do
    wait "${job#* }" || status=1
    tail -n 30 "$results/${job% *}.log"
done
if [[ $steps == *" bench "* ]]; then
    python3 -m tests.benchmarks --except cpu decode --json "$results/gpu.json" 2>&1 | tee "$results/gpu.log" || status=1
fi
exit $status
