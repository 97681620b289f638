"""Someone else's array library joins through an entry point, with nothing private. It is the plugin guide's."""

from tests.docs.pages import blocks, file_added_to
from tests.support import ROOT, install_plugin, run_python, run_script

FILES = {file_added_to(code): code for _, code in blocks(ROOT / "docs/plugins.md")}
LIBRARY, PLUGIN, PROGRAM = FILES["toy.py"], FILES["infinirt_toy.py"], FILES["use_toy.py"]


def install(folder, source):
    install_plugin(folder, "toy", source, group="infinirt.libraries")
    (folder / "toy.py").write_text(LIBRARY)


def test_a_librarys_arrays_are_inputs_once_it_has_a_plugin(tmp_path):
    install(tmp_path, PLUGIN)
    not_yet_loaded = 'import sys; rt.graphed(len)(""); assert "plugin_toy" not in sys.modules\n'
    assert run_script(not_yet_loaded + PROGRAM, path=[tmp_path]) == "3"


def test_a_broken_plugin_is_named_and_its_arrays_run_eagerly(tmp_path):
    install(tmp_path, PLUGIN.replace("@hookimpl\ndef lend", "def lend"))
    done = run_python("-c", PROGRAM, path=[tmp_path])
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
