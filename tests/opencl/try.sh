#!/usr/bin/env bash
# Runs the OpenCL example's tests on PoCL. Run it through ./run. Set OCL_ICD_VENDORS to use a PoCL that you have.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if [ -z "${OCL_ICD_VENDORS:-}" ]; then
    micromamba create --quiet --yes --prefix "$work/pocl" --channel conda-forge pocl-cpu=7.1
    export OCL_ICD_VENDORS="$work/pocl/etc/OpenCL/vendors"
fi
# From a copy, so that the build leaves nothing in the checkout.
cp -r examples/opencl "$work/source"
install() { python -m pip install --quiet --disable-pip-version-check --target "$work/site" "$@"; }
install pyopencl
install --no-deps --no-build-isolation "$work/source"
PYTHONPATH="$work/site${PYTHONPATH:+:$PYTHONPATH}" python -m pytest tests/opencl/on_pocl.py "$@"
