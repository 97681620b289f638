"""Plugins that are broken, slow, old, new or at odds."""

import time

import pytest

from infinirt_core.cli import main
from tests.support import install_plugin, run_python, run_script

BROKEN = {
    "raises": ("raise RuntimeError('no licence')", "no licence"),
    "exits": ("import sys; sys.exit(3)", "SystemExit(3)"),
    "crashes": ("import os; os._exit(7)", "status 7"),
    "circular": ("import infinirt_core; infinirt_core.device('circular')", "while it was being loaded"),
    "misspelt": ("{working}\n@hookimpl\ndef mem_allok(): pass", "mem_allok"),
    "argument": ("{working}\n@hookimpl\ndef fill(colour): pass", "colour"),
    "partial": ("{working}\ndel mem_alloc", "required hooks are missing: mem_alloc"),
    "probing": ("{working}\n@hookimpl\ndef probe(): raise OSError('card on fire')", "card on fire"),
}
LISTING = "for each in rt.plugins(): print(each.name, each.status, each.reason.replace('\\n', ' '))"


@pytest.fixture(scope="module")
def working(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    main(["new-plugin", "toy", str(folder)])
    return (folder / "infinirt_toy.py").read_text()


def listing(folder, **options):
    lines = run_script(LISTING, path=[folder], **options).splitlines()
    return {name: rest for name, _, rest in (line.partition(" ") for line in lines)}


def test_broken_plugins_are_listed_and_do_not_touch_the_cpu(tmp_path, working):
    for name, (source, _) in BROKEN.items():
        install_plugin(tmp_path, name, source.replace("{working}", working))
    install_plugin(tmp_path, "good", working)
    found = listing(tmp_path)
    assert found["good"].startswith("ready") and found["cpu"].startswith("ready")
    for name, (_, cause) in BROKEN.items():
        assert found[name].startswith("broken") and cause in found[name]
    install_plugin(tmp_path, "sleeps", "import time; time.sleep(50)")
    began = time.monotonic()
    script = "import sys; print(rt.device('cpu').zeros(1).numpy(), [m for m in sys.modules if m.startswith('plugin_')])"
    assert run_script(script, path=[tmp_path]) == "[0.] []"
    assert time.monotonic() < began + 50


def test_a_plugin_that_hangs_is_given_up_on(tmp_path):
    install_plugin(tmp_path, "zzz", "import time; time.sleep(50)")
    script = f"from infinirt_core.plugin import survey\nsurvey.PATIENCE_SECONDS = 5\n{LISTING}"
    assert "zzz broken it did not answer in 5 seconds" in run_script(script, path=[tmp_path])


def test_a_failed_probe_raises_by_name_and_warns_otherwise(tmp_path, working):
    install_plugin(tmp_path, "aaa", BROKEN["probing"][0].replace("{working}", working))
    script = """
    import pytest
    with pytest.raises(rt.PluginError, match="card on fire") as raised:
        rt.device("aaa")
    assert isinstance(raised.value.__cause__, OSError)
    with pytest.warns(RuntimeWarning, match="aaa.*card on fire"):
        rt.device()
    """
    run_script(script, path=[tmp_path])


def test_a_newer_interface_is_refused_and_an_older_loads(tmp_path, working):
    install_plugin(tmp_path, "newer", f"{working}\ninterface_version = (1, 99)")
    install_plugin(tmp_path, "older", f"{working}\ninterface_version = (1, 0)")
    found = listing(tmp_path)
    assert found["newer"].startswith("incompatible it needs plugin interface 1.99, and this core has 1.")
    assert found["older"].startswith("ready")


def test_a_clash_of_names_names_both_and_can_be_settled(tmp_path, working):
    install_plugin(tmp_path, "twin", working.replace("toy on", "first on"), "first")
    install_plugin(tmp_path, "twin", working.replace("toy on", "second on"), "second")
    assert "first and second claim this name; set INFINIRT_PLUGIN_TWIN" in listing(tmp_path)["twin"]
    assert listing(tmp_path, env={"INFINIRT_PLUGIN_TWIN": "second"})["twin"].startswith("ready second")


def test_a_plugin_for_another_core_is_refused_before_it_is_imported(tmp_path, working):
    refused = {"future": "infinirt-core>=99", "past": "Infinirt_Core[check] (<0.0.1)"}
    taken = {"plain": "infinirt-core>=0.0.1,<99", "extra": 'infinirt-core>=99; extra == "next"'}
    for name, requires in refused.items():
        install_plugin(tmp_path, name, "import os; os._exit(66)", requires=requires)
    for name, requires in (taken | {"other": "infinirt-core-tools>=99"}).items():
        install_plugin(tmp_path, name, working, requires=requires)
    found = listing(tmp_path)
    for name, requires in refused.items():
        assert found[name].startswith(f"incompatible {name} 1 requires {requires}, and this core is 0.")
    assert [found[name].split()[0] for name in (*taken, "other")] == ["ready"] * 3


def test_two_distributions_clash_even_with_one_module(tmp_path, working):
    folders = [tmp_path / "fork", tmp_path / "upstream"]
    for folder in folders:
        install_plugin(folder, "twin", working, folder.name, module="plugin_twin")
    for choice, outcome in {
        "": "broken fork and upstream claim this name",
        "upstream": "Python finds plugin_twin in fork first",
        "Fork": "twin ready",
    }.items():
        assert outcome in run_script(LISTING, path=folders, env={"INFINIRT_PLUGIN_TWIN": choice})


def test_info_shows_versions_and_what_is_shadowed(tmp_path, working):
    for version in (2, 1):
        install_plugin(tmp_path / str(version), "toy", working, version=version)
    done = run_python("-m", "infinirt_core", "info", path=[tmp_path / "2", tmp_path / "1"])
    assert "toy 2 ready toy on host memory; toy shadows toy 1" in " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("claim", "sign"), [("timing", "claimed, but these hooks are missing"), ("host_functions", "FAILED")]
)
def test_the_kit_fails_a_capability_that_is_claimed_and_absent(tmp_path, working, claim, sign):
    source = f"""{working}
from infinirt_core.plugin import Capability
@hookimpl
def capabilities(): return {{{claim!r}: Capability()}}
@hookimpl
def host_call(): pass
"""
    install_plugin(tmp_path, "liar", source)
    done = run_python("-m", "infinirt_core", "check", "liar", path=[tmp_path])
    assert done.returncode == 1
    assert sign in done.stdout.rpartition("liar FAILED")[0] + done.stderr


def test_a_graph_is_built_only_of_operations_that_the_plugin_has_hooks_for(tmp_path, working):
    source = f"""{working}
graphs = []
@hookimpl
def graph_build(steps):
    graphs.append([(step.op.dst, step.op.src, step.op.nbytes) for step in steps])
    return len(graphs)
@hookimpl
def graph_instantiate(graph): return graph
@hookimpl
def graph_launch(executable):
    for arguments in graphs[executable - 1]: ctypes.memmove(*arguments)
@hookimpl
def graph_destroy(): pass
@hookimpl
def graph_exec_destroy(): pass
"""
    install_plugin(tmp_path, "copier", source)
    done = run_python("-m", "infinirt_core", "check", "copier", path=[tmp_path])
    assert done.returncode == 0, done.stdout


def test_a_plugin_that_fails_keeps_nothing_of_the_call_that_loaded_it(tmp_path):
    install_plugin(tmp_path, "failing", "raise OSError('no card')")
    script = """
    import weakref
    def load(held):
        rt.plugins()
        return weakref.ref(held)
    print(load(set())())
    """
    assert run_script(script, path=[tmp_path]) == "None"
