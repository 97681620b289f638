#!/usr/bin/env bash
# Installs the packages into clean environments, and uses them from outside the checkout.
#   ./run tests/packages/try.sh wheels    wheels made of the present build
#   ./run tests/packages/try.sh sources   the sdists in dist/ and the committed tree by its git URL, on the oldest
#                                         and the newest supported Python that this machine has
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export INFINIRT_CACHE_DIR=$work/cache

shopt -s nullglob
pythons=$(
    for python in $(type -ap python3 python3.{10..20}) "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/python3; do
        "$python" -c 'import sys, ensurepip; assert sys.version_info >= (3, 10); print(sys.version_info[1], sys.executable)' 2> /dev/null || true
    done | sort -n | cut -d' ' -f2-
)
backends() { env/bin/infinirt info --json | env/bin/python -c 'import json, sys; print(*(each["name"] for each in json.load(sys.stdin)["plugins"]))'; }
all=$(echo $( (echo cpu; ls "$root/plugins" | grep -vx transformers) | sort))

# try PYTHON WHAT REQUIREMENT...
try() {
    echo "== $2 on $("$1" --version)"
    rm -rf env cache
    "$1" -m venv env
    env/bin/pip install --quiet --disable-pip-version-check --no-compile pytest mypy cuda-pathfinder "${@:3}"
    # CuPy and cuda-bindings find their compiler so, and a driver of CUDA 12 must be able to follow it.
    env/bin/python -c 'from cuda.pathfinder import load_nvidia_dynamic_lib as load; print(load("nvrtc").abs_path)' | grep '/env/.*/libnvrtc\.so\.12$'
    env/bin/infinirt demo
    env/bin/infinirt info > /dev/null
    env/bin/infinirt check cpu | tail -n 2
    env/bin/mypy --strict --cache-dir /dev/null "$(cp "$root/tests/packages/typed_usage.py" . && echo typed_usage.py)"
    diff <(echo "$all") <(backends)
    env/bin/pip uninstall --quiet --yes infinirt-ascend
    diff <(echo "${all/ascend /}") <(backends)
    env/bin/infinirt demo > /dev/null
}

if [ "$1" = wheels ]; then
    # A build rewrites the metadata in its folder, which tests that run meanwhile would read.
    mkdir source
    (cd "$root" && git ls-files -z --cached --others --exclude-standard | xargs -0 cp -a --parents -t "$work/source" build/{cython,lib.*})
    python -m pip wheel --quiet --disable-pip-version-check --no-build-isolation --no-deps --wheel-dir wheels ./source ./source/plugins/*/
    for wheel in wheels/*.whl; do
        files=$(python -m zipfile --list "$wheel")
        grep -q '/py\.typed' <<< "$files"
        grep -q '/LICENSE' <<< "$files"
    done
    grep -q 'service\.ptx' <<< "$(python -m zipfile --list wheels/infinirt_nvidia-*.whl)"
    grep -q 'infinirt_prelude\.h' <<< "$(python -m zipfile --list wheels/infinirt_core-*.whl)"
    try "$root/.venv/bin/python" wheels wheels/*.whl
    exit
fi
cp -r "$root/tests" .
from_git=("git+file://$root")
for plugin in "$root"/plugins/*; do from_git+=("git+file://$root#subdirectory=plugins/${plugin##*/}"); done
while read -r python; do
    try "$python" sdists "$root"/dist/*.tar.gz < /dev/null
    # rt.graphed follows instructions, which differ between Python versions.
    env/bin/python -m pytest --quiet --no-header -k "not torch" tests/graph/test_{graphed_state,graphed_effects,python_programs}.py < /dev/null | tail -n 1
    try "$python" "the git URL" "${from_git[@]}" < /dev/null
done < <(sed -n '1p;$p' <<< "$pythons" | uniq)
