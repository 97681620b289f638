"""Someone else's array library joins through an entry point, with nothing private."""

from tests.support import install_plugin, run_python, run_script

LIBRARY = """
import numpy as np

class Array:
    def __init__(self, values): self.values = np.asarray(values)
    shape = property(lambda self: self.values.shape)
    def __dlpack__(self, **options): return self.values.__dlpack__(**options)
    def __dlpack_device__(self): return self.values.__dlpack_device__()
"""
PLUGIN = """
import numpy as np
import toy
from infinirt_core.plugin import hookimpl

interface_version = (1, 2)

@hookimpl
def array_type(): return toy.Array
@hookimpl
def lend(array): return array, array.values, 0
@hookimpl
def from_tensor(tensor): return toy.Array(np.from_dlpack(tensor))
@hookimpl
def memory_of(array): return array.values.ctypes.data, array.values.nbytes
"""
PROGRAM = """
import sys
rt.graphed(len)("")
assert "plugin_toy" not in sys.modules
import toy

stream = rt.device("cpu").stream()

@rt.graphed(buckets=[4])
def step(stream, x):
    assert type(x) is toy.Array
    stream.fill(x, 0)
    return x

for length in (2, 3):
    x = toy.Array([1] * length)
    assert step(stream, x) is x
    stream.synchronize()
    assert x.values.tolist() == [0] * length
print(step.stats().replays, *step.stats().reasons)
"""


def install(folder, source):
    install_plugin(folder, "toy", source, group="infinirt.libraries")
    (folder / "toy.py").write_text(LIBRARY)


def test_a_librarys_arrays_are_inputs_once_it_has_a_plugin(tmp_path):
    install(tmp_path, PLUGIN)
    assert run_script(PROGRAM, path=[tmp_path]) == "2"


def test_a_broken_plugin_is_named_and_its_arrays_run_eagerly(tmp_path):
    install(tmp_path, PLUGIN.replace("@hookimpl\ndef lend", "def lend"))
    done = run_python("-c", f"import infinirt_core as rt\n{PROGRAM}", path=[tmp_path])
    assert done.stdout.startswith("0 ") and "no plugin" in done.stdout, done.stderr
    assert "plugin for toy" in done.stderr and "required hooks are missing: lend" in done.stderr


def test_a_library_of_models_chooses_the_class_that_graphs_them(tmp_path):
    plugin = """
import infinirt_core as rt
from infinirt_core.plugin import hookimpl

interface_version = (1, 3)

class Special(rt.Graphed): pass

@hookimpl
def graphed_type(function): return Special if function is abs else None
"""
    install(tmp_path, plugin)
    program = "import toy; print(*(type(rt.graphed(each)).__name__ for each in (abs, len)))"
    assert run_script(program, path=[tmp_path]) == "Special Graphed"
