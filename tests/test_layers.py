"""Imports point down the list of layers, and backends see only what an outsider would."""

import ast
import re

import pytest

from tests.support import ROOT

LAYERS = ["cli", "conformance", "runtime", "observers", "graph", "device", "backends", "plugin"]
SOURCES = sorted(path for path in (ROOT / "infinirt_core").rglob("*") if path.suffix in (".py", ".pxd"))


def imports_at_run_time(tree):
    if isinstance(tree, ast.Import):
        yield from (alias.name for alias in tree.names)
    elif isinstance(tree, ast.ImportFrom):
        assert tree.level == 0, "imports are absolute"
        yield from (f"{tree.module}.{alias.name}" for alias in tree.names)
    elif isinstance(tree, ast.If) and ast.unparse(tree.test) == "TYPE_CHECKING":
        for node in tree.orelse:
            yield from imports_at_run_time(node)
    else:
        for node in ast.iter_child_nodes(tree):
            yield from imports_at_run_time(node)


def layers_used(path):
    """The package's front counts as the layer above all that it exports."""
    text = path.read_text()
    is_python = path.suffix == ".py"
    names = imports_at_run_time(ast.parse(text)) if is_python else re.findall(r"from (\S+) cimport", text)
    parts = [name.removeprefix("cython.cimports.").split(".") for name in names]
    return {
        part[1] if {*part[1:2]} & {*LAYERS} else "runtime" for part in parts if part[0] == "infinirt_core"
    }


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    mine = [path for path in SOURCES if path.relative_to(ROOT).parts[1].split(".")[0] == layer]
    allowed = set(LAYERS[LAYERS.index(layer) :])
    assert mine
    assert {path: above for path in mine if (above := layers_used(path) - allowed)} == {}


def test_plugins_import_only_the_plugin_interface_and_the_shared_backends():
    used = {path: layers_used(path) for path in ROOT.glob("plugins/*/infinirt_*/*.py")}
    assert set().union(*used.values()) == {"plugin", "backends"}, used
