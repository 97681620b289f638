import pytest

import infinirt_core as rt
from tests.support import run_script


def test_the_default_is_an_accelerator_if_there_is_one():
    found = rt.devices()
    assert found[-1].type == "cpu"
    assert rt.device() is found[0]


@pytest.mark.parametrize("name", ["cpu", "cpu:0", " CPU : 0 "])
def test_names_are_taken_as_users_write_them(cpu, name):
    assert rt.device(name) is cpu


def test_devices_are_picked_by_what_they_can_do(cpu):
    assert rt.device(require="host_access") is cpu
    assert rt.device(prefer=["host_access"]) is cpu
    assert rt.device("cpu", prefer="early_launch") is cpu
    with pytest.raises(rt.UnsupportedError, match=r"cpu:0 lacks async_alloc \(it is emulated"):
        rt.device(require={"async_alloc": "native"})


def test_importing_loads_no_plugin_and_no_numpy():
    script = """
    import re, sys
    print([name for name in sys.modules if re.match("numpy|cuda|infinirt_nvidia|.*backends", name)])
    """
    assert run_script(script) == "[]"
