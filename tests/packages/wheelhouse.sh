#!/usr/bin/env bash
# Makes a folder of our freshly built wheels fit for `pip install --no-index --find-links FOLDER`.
set -euo pipefail
folder=$1

# auditwheel fails unless the wheel meets a manylinux policy, and tags it with the oldest one that it meets.
built=("$folder"/infinirt_core-*-linux_*.whl)
report=$(auditwheel repair --wheel-dir "$folder" "${built[@]}" 2>&1) || { echo "$report" >&2; exit 1; }
rm "${built[@]}"
auditwheel show "$folder"/infinirt_core-*manylinux*.whl

# Our names are not reserved on any index. Given our wheels as files, pip looks there only for the others.
python -m pip download --quiet --disable-pip-version-check --only-binary :all: --dest "$folder" "$folder"/infinirt_*.whl
