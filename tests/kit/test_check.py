"""What `infinirt check` vouches for, and the faults that it finds in a plugin on host memory."""

import pytest

from infinirt_core.cli import main
from tests.support import install_plugin, run_python, run_script

GRAPHS = """
graphs = {}
@hookimpl
def graph_build(device, steps):
    graphs[handle := next(device.handles)] = [(step.op.dst, step.op.src, step.op.nbytes) for step in steps]
    return handle
@hookimpl
def graph_instantiate(graph): return graph
@hookimpl
def graph_launch(executable):
    for arguments in graphs[executable]: ctypes.memmove(*arguments)
@hookimpl
def graph_destroy(): pass
@hookimpl
def graph_exec_destroy(): pass
"""
TWO_CARDS = """
@hookimpl
def probe(): return [DeviceInfo("card"), DeviceInfo("card")]
"""
KERNELS = """
@hookimpl
def module_load(): raise NotImplementedError
@hookimpl
def module_unload(): raise NotImplementedError
@hookimpl
def kernel_lookup(): raise NotImplementedError
@hookimpl
def launch(): raise NotImplementedError
"""
FAULTS = {
    "test_freed_memory_comes_back": "@hookimpl\ndef mem_free(device, address): pass",
    "test_copies_go_to_and_from_a_peer": f"{TWO_CARDS}\n@hookimpl\ndef copy_peer(): pass",
    "test_an_index_opens_its_own_device": f"{TWO_CARDS}\ncard = Card()\n@hookimpl\ndef open_device(): return card",
    "test_allocations_are_aligned": """
aligned = mem_alloc, mem_free
@hookimpl
def mem_alloc(device, nbytes): return aligned[0](device, nbytes + 8) + 8
@hookimpl
def mem_free(device, address): aligned[1](device, address - 8)
""",
}


class Toy:
    """The scaffold, with more hooks."""

    def __init__(self, folder):
        main(["new-plugin", "toy", str(folder / "scaffold")])
        self._scaffold = (folder / "scaffold/infinirt_toy.py").read_text()
        self._folder = folder
        self._env = {"INFINIRT_CACHE_DIR": str(folder / "cache")}

    def install(self, hooks, version=1):
        self._site = self._folder / str(version)
        install_plugin(self._site, "toy", self._scaffold + hooks, version=version)

    def check(self, *arguments):
        return run_python("-m", "infinirt_core", "check", *arguments, path=[self._site], env=self._env)

    def graphs(self, name):
        script = f"graph = rt.device({name!r}).capabilities['graph']; print(graph.level, graph.reason)"
        return run_script(script, path=[self._site], env=self._env)


@pytest.fixture
def toy(tmp_path):
    return Toy(tmp_path)


def test_a_pass_counts_for_its_device_and_its_version_of_the_plugin(toy):
    toy.install(GRAPHS + TWO_CARDS)
    assert "`infinirt check toy:1`" in toy.graphs("toy:1")
    assert toy.check("toy:1").returncode == 0
    assert [toy.graphs(f"toy:{index}").split()[0] for index in (0, 1)] == ["emulated", "native"]
    toy.install(GRAPHS + TWO_CARDS, version=2)
    assert toy.graphs("toy:1").startswith("emulated")


def test_a_backends_name_checks_each_of_its_devices(toy):
    toy.install(f"{TWO_CARDS}\n@hookimpl\ndef open_device(index): return [Card()][index]")
    done = toy.check("toy")
    assert done.returncode == 1
    assert done.stdout.splitlines()[-3:] == ["toy:0 passed", "toy:1 FAILED", "toy FAILED"]


def test_a_pass_that_launched_no_kernel_leaves_graphs_emulated(toy):
    toy.install(GRAPHS + KERNELS)
    done = toy.check("toy")
    assert done.returncode == 0, done.stdout
    assert "No kernel was launched on toy:0" in done.stdout
    assert toy.graphs("toy").startswith("emulated the check launched no kernel")


def test_a_timeout_shows_where_the_plugin_hung(toy):
    toy.install("import time\n@hookimpl\ndef open_device(): time.sleep(50)")
    done = toy.check("toy", "--timeout", "2")
    assert done.returncode == 1
    assert "in open_device" in done.stderr


@pytest.mark.parametrize("test", FAULTS)
def test_the_first_failure_names_the_fault(toy, test):
    toy.install(FAULTS[test])
    done = toy.check("toy:0")
    assert done.returncode == 1
    assert test in next(line for line in done.stdout.splitlines() if line.startswith("FAILED"))
