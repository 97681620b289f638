import json
from pathlib import Path

import pytest

from tests.support import ROOT, run_python, run_script

# A real GPU would be chosen before a stand-in.
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def check(backend, env, *options):
    """Run `infinirt check` in a stand-in's environment, on its first device unless another is named."""
    backend = backend if ":" in backend else f"{backend}:0"
    image = Path(env["INFINIRT_CACHE_DIR"]).with_name("axpy.image")
    return run_python("-m", "infinirt_core", "check", backend, "--kernels", image, *options, env=env)


def assert_passes(backend, env):
    done = check(backend, env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def capabilities(backend, env):
    script = f"""
    import dataclasses, json
    found = rt.device({backend!r}).capabilities
    print(json.dumps({{name: dataclasses.asdict(capability) for name, capability in found.items()}}))
    """
    return json.loads(run_script(script, env=env))


def statuses(env):
    script = (
        "import json; print(json.dumps({each.name: [each.status, each.reason] for each in rt.plugins()}))"
    )
    return json.loads(run_script(script, env=env))


def fetched(pattern):
    for path in (ROOT / ".vendor").glob(pattern):
        return path
    pytest.skip(f"tests/vendors/fetch.sh has not brought {pattern}")
