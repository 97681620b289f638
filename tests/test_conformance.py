from infinirt_core.conformance.suite import *  # noqa: F403
from tests.support import run_python


def test_the_checker_finds_nothing_in_the_kit(device):
    done = run_python("-m", "infinirt_core", "check", device.type, env={"INFINIRT_CHECK": "1"})
    assert done.returncode == 0, done.stdout
