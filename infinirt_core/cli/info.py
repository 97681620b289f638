"""List the plugins, their devices, and what each device can do."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from typing import Any

from infinirt_core._api.selection import open_device
from infinirt_core.plugin.discovery import PluginInfo, load_plugin
from infinirt_core.plugin.errors import Error
from infinirt_core.plugin.survey import plugins

_PLUGIN_KEYS = ("name", "status", "reason", "distribution", "version", "shadows")
_STYLES = {"ready": "green", "native": "green", "emulated": "yellow", "broken": "red", "incompatible": "red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    installed = plugins()
    report = {
        "plugins": [{key: getattr(each, key) for key in _PLUGIN_KEYS} for each in installed],
        "devices": [_describe(each, index) for each in installed for index in range(len(each.devices))],
    }
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        _print_tables(report)
    return 0


def _describe(plugin: PluginInfo, index: int) -> dict[str, Any]:
    found = plugin.devices[index]
    described = {"type": plugin.name, "index": index, "name": found.name, "verified": found.verified}
    described |= {"software": found.software, "assumptions": found.assumptions}
    try:
        device = open_device(load_plugin(plugin.name), index)
        free, total = device.mem_info()
    except Error as error:
        return {**described, "error": str(error)}
    capabilities = {name: asdict(capability) for name, capability in device.capabilities.items()}
    return {**described, "free_bytes": free, "total_bytes": total, "capabilities": capabilities}


def _print_tables(report: dict[str, list[dict[str, Any]]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(markup=False, highlight=False, emoji=False)

    def show(headings: tuple[str, str, str], rows: list[tuple[str, str, str]]) -> None:
        table = Table(*headings, box=None)
        table.columns[2].overflow = "fold"
        for name, state, reason in rows:
            table.add_row(name, Text(state, _STYLES.get(state, "dim")), reason)
        console.print(table)

    show(("plugin", "status", "reason"), [_plugin_row(each) for each in report["plugins"]])
    for device in report["devices"]:
        console.print(f"\n{device['type']}:{device['index']}  {device['name']}", style="bold")
        if "error" in device:
            console.print(f" did not open: {device['error']}")
            continue
        console.print(f" {device['free_bytes'] / 2**30:.1f} of {device['total_bytes'] / 2**30:.1f} GiB free")
        if not device["verified"]:
            console.print(" not verified on hardware", style="yellow")
        for assumption in device["assumptions"]:
            console.print(f" assumes that {assumption}", style="yellow")
        rows = [(name, str(each["level"]), _details(each)) for name, each in device["capabilities"].items()]
        show(("capability", "level", "reason"), rows)


def _plugin_row(plugin: dict[str, Any]) -> tuple[str, str, str]:
    reason = plugin["reason"]
    if plugin["shadows"]:
        reason += f"; {plugin['distribution']} shadows {', '.join(plugin['shadows'])}"
    return f"{plugin['name']} {plugin['version']}".strip(), plugin["status"], reason


def _details(capability: dict[str, Any]) -> str:
    limits = [f"{name} {limit}" for name, limit in capability["limits"].items()]
    return "; ".join([capability["reason"], *limits])
