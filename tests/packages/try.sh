#!/usr/bin/env bash
# Installs the packages into clean environments, and uses them from outside the checkout with no compiler on the PATH.
# Run `./run install` first.
#   ./run tests/packages/try.sh wheels    wheels made of the present build
#   ./run tests/packages/try.sh dist      the wheels that `./run packages` left in dist/
#   ./run tests/packages/try.sh git       the committed tree, by its git URL
#   ./run tests/packages/try.sh sdists    the sdists in dist/, on the oldest and the newest Python that this machine has
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export INFINIRT_CACHE_DIR=$work/cache

shopt -s nullglob
own_python=$root/.venv/bin/python
plugins=$(ls "$root/plugins")
all_backends=$(echo $(printf '%s\n' cpu $plugins | grep -vx transformers | sort))

bare() { PATH=$work/env/bin "$@"; }
install=(env/bin/pip install --quiet --disable-pip-version-check --no-compile)
backends() { bare infinirt info --json | bare python -c 'import json, sys; print(*(each["name"] for each in json.load(sys.stdin)["plugins"]))'; }
site_packages() { "$1" -c 'import site; print(site.getsitepackages()[0])'; }

# new_environment PYTHON TITLE
new_environment() {
    echo "== $2 on $("$1" --version)"
    rm -rf env cache
    "$1" -m venv env
}

check_commands() {
    "${install[@]}" pytest mypy cuda-pathfinder
    # CuPy and cuda-bindings find their compiler so, and a driver of CUDA 12 must be able to follow it.
    bare python -c 'from cuda.pathfinder import load_nvidia_dynamic_lib as load; print(load("nvrtc").abs_path)' | grep '/env/.*/libnvrtc\.so\.12$'
    bare infinirt demo
    bare infinirt info > /dev/null
    bare infinirt check cpu | tail -n 2
    cp "$root/tests/packages/typed_usage.py" .
    bare mypy --strict --cache-dir /dev/null typed_usage.py
    diff <(echo "$all_backends") <(backends)
    env/bin/pip uninstall --quiet --yes infinirt-ascend
    diff <(echo "${all_backends/ascend /}") <(backends)
    bare infinirt demo > /dev/null
}

# run_page PAGE: run its Python blocks in order, and see that they used the installed core.
run_page() {
    awk '/^```/ { is_python = $0 == "```python"; next } is_python' "$root/$1" > page.py
    echo 'import sys; assert rt.__file__.startswith(sys.prefix)' >> page.py
    bare python page.py
}

check_pages() {
    run_page README.md
    run_page docs/getting-started.md
    # PyTorch may take gigabytes to install, so the checkout's environment lends it, from the end of the path.
    site_packages "$own_python" > "$(site_packages env/bin/python)/lent.pth"
    run_page docs/pytorch.md
}

# check_wheels FOLDER
check_wheels() {
    for wheel in "$1"/infinirt_*.whl; do
        files=$(python -m zipfile --list "$wheel")
        grep -q '/py\.typed' <<< "$files"
        grep -q '/LICENSE' <<< "$files"
    done
    grep -q 'service\.ptx' <<< "$(python -m zipfile --list "$1"/infinirt_nvidia-*.whl)"
    grep -q 'infinirt_prelude\.h' <<< "$(python -m zipfile --list "$1"/infinirt_core-*manylinux*.whl)"
    new_environment "$own_python" wheels
    bare "${install[@]}" --no-index --find-links "$1" infinirt-core $(printf 'infinirt-%s ' $plugins)
    check_commands
    check_pages
}

case ${1:-} in
wheels)
    # A build rewrites the metadata in its folder, which tests that run meanwhile would read.
    mkdir source
    (cd "$root" && git ls-files -z --cached --others --exclude-standard | xargs -0 cp -a --parents -t "$work/source" build/{cython,lib.*})
    python -m pip wheel --quiet --disable-pip-version-check --no-build-isolation --no-deps --wheel-dir wheels ./source ./source/plugins/*/
    "$root/tests/packages/wheelhouse.sh" wheels
    check_wheels wheels
    ;;
dist) check_wheels "$root/dist" ;;
git)
    urls=("git+file://$root")
    for plugin in $plugins; do urls+=("git+file://$root#subdirectory=plugins/$plugin"); done
    new_environment "$own_python" "the git URL"
    "${install[@]}" "${urls[@]}"
    check_commands
    check_pages
    ;;
sdists)
    pythons=$(
        for python in $(type -ap python3 python3.{10..20}) "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/python3; do
            "$python" -c 'import sys, ensurepip; assert sys.version_info >= (3, 10); print(sys.version_info[1], sys.executable)' 2> /dev/null || true
        done | sort -n | cut -d' ' -f2-
    )
    cp -r "$root/tests" .
    while read -r -u 3 python; do
        new_environment "$python" sdists
        "${install[@]}" "$root"/dist/infinirt_*.tar.gz
        check_commands
        # rt.graphed follows instructions, which differ between Python versions.
        env/bin/python -m pytest --quiet --no-header -k "not torch" tests/graph/test_{graphed_state,graphed_effects,python_programs}.py | tail -n 1
    done 3< <(sed -n '1p;$p' <<< "$pythons" | uniq)
    ;;
*)
    sed -n '2,7s/^# //p' "$root/tests/packages/try.sh"
    exit 2
    ;;
esac
