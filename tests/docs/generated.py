"""Writes the manual's generated parts. An argument is `infinirt info --json` from an NVIDIA host."""

import dataclasses
import inspect
import json
import sys
import tempfile
from pathlib import Path

import infinirt_core as rt
from infinirt_core import plugin
from infinirt_core.plugin import arrays, hookspecs, library_hooks
from infinirt_core.plugin.capabilities import FEATURES
from tests.docs.graph_sample import DRAWING, drawing, explanation
from tests.docs.pages import table, with_section
from tests.docs.reference import api_reference
from tests.support import ROOT
from tests.vendors.standins import INSTALLS, build, with_compiler
from tests.vendors.support import capabilities

# CI has no GPU, so this column is kept. A test on the GPU keeps it true.
NVIDIA_LEVELS = Path(__file__).with_name("nvidia.json")
MARKS = {"native": "●", "emulated": "○", "unsupported": ""}


def levels_of(device):
    return {name: str(capability.level) for name, capability in device.capabilities.items()}


def support_table():
    columns = {"cpu": levels_of(rt.device("cpu")), "nvidia": json.loads(NVIDIA_LEVELS.read_text())}
    for backend in INSTALLS:
        with tempfile.TemporaryDirectory() as folder:
            env = build(with_compiler(backend), Path(folder))
            found = capabilities(backend, env | {"INFINIRT_TRUST_GRAPHS": backend})
        heading = backend if found["graph"]["verified"] else f"{backend} †"
        columns[heading] = {name: capability["level"] for name, capability in found.items()}
    rows = [
        [f"`{name}`: {feature.summary}", *(MARKS[levels[name]] for levels in columns.values())]
        for name, feature in FEATURES.items()
    ]
    return table(["Capability", *columns], rows)


def prose(documented):
    return " ".join(inspect.getdoc(documented).split())


def hook_row(name, spec):
    signature = inspect.signature(spec)
    return [
        f"`{name}({', '.join(list(signature.parameters)[1:])})`",
        f"`{signature.return_annotation}`",
        prose(spec),
    ]


def hook_tables(groups):
    for group in groups:
        rows = [hook_row(name, spec) for name, spec in vars(group).items() if not name.startswith("_")]
        yield f"## {group.__name__.removesuffix('Hooks')} hooks"
        yield prose(group)
        yield table(["Hook", "Returns", "Does"], rows)


def library_reference():
    parts = [*hook_tables(library_hooks.LIBRARY_HOOK_GROUPS), "## Records and protocols"]
    for name, cls in vars(arrays).items():
        if isinstance(cls, type) and cls.__module__ == arrays.__name__:
            methods = [
                pair for pair in vars(cls).items() if pair[0][0] != "_" and inspect.isfunction(pair[1])
            ]
            rows = [hook_row(*pair) for pair in methods if pair[1].__doc__]
            fields = ", ".join(f"`{field}`" for field in inspect.get_annotations(cls))
            parts += [
                f"### {name}",
                fields,
                inspect.getdoc(cls),
                rows and table(["Method", "Returns", "Does"], rows),
            ]
    return "\n\n".join(filter(None, parts))


def hook_reference():
    version = ".".join(map(str, plugin.INTERFACE_VERSION))
    parts = [f"This is interface {version}. {inspect.getdoc(hookspecs).split(chr(10) * 2)[1]}"]
    parts += hook_tables(hookspecs.HOOK_GROUPS)
    rows = [
        [
            f"`{name}`",
            "; or ".join(", ".join(f"`{hook}`" for hook in group) for group in feature.hook_groups)
            or "A claim",
            ", ".join(f"`{need}`" for need in feature.needs),
            feature.emulation.capitalize() or "Unsupported",
        ]
        for name, feature in FEATURES.items()
    ]
    parts += [
        "## Capabilities",
        table(["Capability", "Native with", "And native", "Otherwise"], rows),
        "## Records",
    ]
    for name in plugin.__all__:
        if dataclasses.is_dataclass(record := getattr(plugin, name)):
            fields = ", ".join(f"`{field.name}: {field.type}`" for field in dataclasses.fields(record))
            parts += [
                f"### {name}",
                fields,
                *[inspect.getdoc(record)] * (not record.__doc__.startswith(f"{name}(")),
            ]
    return "\n\n".join(parts)


SECTIONS = {
    "api": ("api.md", api_reference),
    "support": ("backends.md", support_table),
    "hooks": ("hooks.md", hook_reference),
    "library-hooks": ("libraries.md", library_reference),
    "explain": ("graphs.md", explanation),
}


def renewed(section):
    """The page's path, and what it should hold."""
    page, make = SECTIONS[section]
    path = ROOT / "docs" / page
    return path, with_section(path.read_text(), section, make())


if __name__ == "__main__":
    for report in sys.argv[1:]:
        gpu = next(
            each for each in json.loads(Path(report).read_text())["devices"] if each["type"] == "nvidia"
        )
        levels = {name: capability["level"] for name, capability in gpu["capabilities"].items()}
        NVIDIA_LEVELS.write_text(json.dumps(levels, indent=1) + "\n")
    for path, text in map(renewed, SECTIONS):
        path.write_text(text)
    DRAWING.write_text(drawing())
