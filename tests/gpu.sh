#!/usr/bin/env bash
# Builds, tests and benchmarks on a host with an NVIDIA GPU, in the active Python environment. It needs no
# network if that has the peers (torch, transformers, CuPy, cuda.core), Cython 3.3.2, apache-tvm-ffi, pytest, hypothesis
# and expecttest.
#   tests/gpu.sh [install] [test] [stress] [sanitize] [decode] [bench]     all by default
# WHEELS names a folder of wheels to install first, and RESULTS one for the logs and JSON.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
results=${RESULTS:-build/results} steps=" ${*:-install test stress sanitize decode bench} " status=0
mkdir -p "$results"
lock=$(python3 -c 'from tests.benchmarks.harness import LOCK; print(LOCK)')

if [[ $steps == *" install "* ]]; then
    pip=(python3 -m pip install --quiet --no-index --no-deps --no-build-isolation)
    [ -z "${WHEELS:-}" ] || "${pip[@]}" "$WHEELS"/*.whl || exit
    "${pip[@]}" -e . $(printf -- '-e %s ' plugins/*/) || exit
fi

# in_background NAME COMMAND...: its output goes to a log, whose end is shown afterwards.
jobs=()
in_background() {
    "${@:2}" > "$results/$1.log" 2>&1 &
    jobs+=("$1 $!")
}
# The peer compiles its decode step beside the tests, and the lock keeps its timing until they are over.
beside() { in_background "$1" flock --shared "$lock" "${@:2}"; }
pytest=(python3 -m pytest -q -p no:benchmark --tb=short -rfE)
[[ $steps == *" test "* ]] && beside test "${pytest[@]}" -n 8 --timeout 200
if [[ $steps == *" stress "* ]]; then
    for part in 0 1 2 3; do
        beside programs$part python3 -m tests.graph.test_random_programs nvidia $((5000 * part)) 5000
    done
    for part in 0 1 2 3; do beside operators$part python3 -m tests.pytorch.operators $part 4; done
    for part in 0 1; do beside derivatives$part python3 -m tests.pytorch.derivatives cuda $part 2; done
    beside training python3 -m tests.pytorch.test_random_training cuda 0 100
    beside exits python3 -m tests.device.test_processes nvidia 48
fi
if [[ $steps == *" sanitize "* ]]; then
    # The tests that launch each of our own kernels, and that hold no stream back.
    # CUDA 13.0's memcheck at times faults by itself on a conditional node, on cuda.core's as on ours.
    ours="logits_match and qwen3 or many_inputs or any_alignment or strided_views_are"
    for tool in memcheck racecheck; do
        [ $tool = racecheck ] && ours+=" or loop_of_kernels"
        beside $tool compute-sanitizer --tool $tool --report-api-errors no --error-exitcode 1 "${pytest[@]}" -k "nvidia and ($ours)" \
            tests/examples/test_decode.py tests/graph/test_graphed.py tests/graph/test_params.py tests/test_conformance.py
        # Without PyTorch's cache of blocks, memcheck knows where each tensor ends.
        beside backend-$tool env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $tool --kernel-name kns=linear --kernel-name kns=attention \
            --report-api-errors no --error-exitcode 1 "${pytest[@]}" -k "cuda and (odd_sizes or launch or strided)" tests/inductor/test_{linear,attention}.py
    done
fi
[[ $steps == *" decode "* ]] && in_background decode python3 -m tests.benchmarks decode --json "$results/decode.json"
for job in "${jobs[@]}"; do
    wait "${job#* }" || status=1
    tail -n 30 "$results/${job% *}.log"
done
if [[ $steps == *" bench "* ]]; then
    python3 -m tests.benchmarks --except cpu cpu-kernels cpu-decode growth decode --json "$results/gpu.json" 2>&1 | tee "$results/gpu.log" || status=1
fi
exit $status
