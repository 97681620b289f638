#!/usr/bin/env bash
# Builds a copy of the compiled code under a sanitizer, and runs the CPU's tests on it.
#   ./run tests/sanitize.sh address|thread
set -euo pipefail
cd "$(dirname "$0")/.."
kind=$1 copy=build/$1
mkdir -p "$copy"
git ls-files --cached --others --exclude-standard infinirt_core tests examples setup.py pyproject.toml README.md |
    xargs cp --parents --preserve=timestamps --update --target-directory "$copy"
cd "$copy"
CFLAGS="-fsanitize=$kind -fno-omit-frame-pointer" LDFLAGS="-fsanitize=$kind" python setup.py --quiet build_ext --inplace > /dev/null

# Python is not built for it, so the runtime is preloaded, into this process alone: no test here starts another.
# Python keeps memory at exit, and its own allocator would hide ours. ThreadSanitizer needs fixed addresses.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 TSAN_OPTIONS=halt_on_error=1:allocator_may_return_null=1
PYTHONMALLOC=malloc setarch -R env LD_PRELOAD="$(cc -print-file-name="lib${kind:0:1}san.so")" python -c '
import os, sys, pytest
del os.environ["LD_PRELOAD"]
sys.exit(pytest.main(sys.argv[1:]))' -q -s -rfE -p no:cacheprovider -k "not (nvidia or gibi or bounded or in_the_kit or torch or any_library or workers_need or stays_flat or only_when_asked or no_system_compiler or first_format or descriptors or at_exit or swapped or negated)" \
    tests/test_{conformance,model,faults,runtime,soak}.py tests/graph tests/debug tests/backends \
    tests/device/test_{allocator,bad_input,failures,kernel,other_libraries,tensor,threads,transfers,values}.py
