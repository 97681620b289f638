#!/usr/bin/env bash
# Runs the oldest and the newest supported CUDA builds of PyTorch over the stand-in driver, each in an
# environment of its own. Run it through ./run, after `./run packages`. PYTHON runs one that you have instead.
#   ./run tests/vendors/try_pytorch.sh [PYTHON]
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONPATH=$PWD:$PWD/plugins/nvidia TORCHINDUCTOR_COMPILE_THREADS=1
export TORCHINDUCTOR_CACHE_DIR=$work/inductor TRITON_CACHE_DIR=$work/triton

try() {
    local over=(timeout 900 "$1" -m tests.vendors.standins.nvidia --pytorch --)
    # The tests would only skip on a build without CUDA.
    "${over[@]}" -c 'import torch; print("==", torch.__version__, "on", torch.cuda.get_device_name())'
    "${over[@]}" -m pytest --quiet --no-header -p no:cacheprovider tests/pytorch/test_{versions,host_work}.py
    # A CUDA build is also what pip gives a machine with no GPU.
    "$1" -m pytest --quiet --no-header -p no:cacheprovider -rf tests/pytorch/test_{settings,graphed_module,mixing}.py
}

if [ $# -gt 0 ]; then
    try "$1"
    exit
fi
for version in 2.11.0 2.14.1; do
    python -m venv --clear "$work/env"
    # The stand-in for libcudart is built against CUDA 13's headers, of which PyTorch does not bring crt/.
    "$work/env/bin/pip" install --quiet --disable-pip-version-check --no-compile "torch==$version" \
        "nvidia-cuda-crt>=13,<14" pytest pytest-timeout dist/infinirt_{core,nvidia}-*.whl
    try "$work/env/bin/python"
done
