#!/usr/bin/env bash
# Compiles our kernels with AMD's real hiprtc, from conda-forge. It needs micromamba, and no card.
set -euo pipefail
cd "$(dirname "$0")/../.."
prefix=$PWD/.vendor/hiprtc
[ -d "$prefix" ] || micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge hip-runtime-amd=6.3.3
# The system's libstdc++ may be too old for it.
LD_PRELOAD=$prefix/lib/libstdc++.so.6 exec python -m pytest tests/vendors/hiprtc_checks.py "$@"
