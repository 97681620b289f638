#!/usr/bin/env bash
# Runs NVIDIA's plugin over the stand-in driver, two machines at a time, and fails unless that executes
# 80% of the plugin's statements. `inductor/` needs a CUDA build of PyTorch, so tests/inductor runs it on the CPU.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export COVERAGE_FILE=$work/coverage INFINIRT_KIT_QUICK=1

over() { python -m tests.vendors.standins.nvidia --machine "$1" -- "${@:2}"; }

# Only tests that use the GPU count. PyTorch's and cuda.core's kernels do not run on the stand-in.
test_on() {
    over "$1" -m coverage run --parallel-mode --source infinirt_nvidia -m pytest --quiet --no-header -rfE \
        -p no:cacheprovider -m gpu -k "not torch and not cuda_cores and not in_the_kit" \
        tests/test_conformance.py tests/nvidia "${@:2}"
}

cuda13() {
    test_on cuda13.0-sm90 tests/graph tests/debug tests/device/test_{control,processes}.py
    over cuda13.0-sm90 -m infinirt_core check nvidia:1 | tail -n 8
}

cuda12() {
    test_on cuda12.2-sm80 tests/graph
    test_on cuda12.8-sm80
}

status=0 jobs=()
for job in cuda13 cuda12; do
    $job > "$work/$job.log" 2>&1 &
    jobs+=($!)
done
for job in "${jobs[@]}"; do wait "$job" || status=1; done
tail -n +1 "$work"/*.log
coverage combine --quiet
coverage report --omit '*/inductor/*' --skip-covered --fail-under 80
exit $status
