"""What installed distributions say of their plugins. Nothing here imports one."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING

from infinirt_core.plugin.errors import IncompatiblePluginError, PluginError
from infinirt_core.plugin.hookspecs import PROJECT

if TYPE_CHECKING:
    from importlib_metadata import EntryPoint, IDistribution

_CORE = "infinirt-core"
LIBRARIES = f"{PROJECT}.libraries"


@dataclass(frozen=True)
class Claim:
    """A distribution's entry point."""

    entry: EntryPoint
    source: IDistribution

    @cached_property
    def _headers(self) -> list[tuple[str, str]]:
        # The standard parser takes longer to import than every plugin takes to probe.
        text = self.source.read_text("METADATA") or self.source.read_text("PKG-INFO") or ""
        return re.findall(r"^([\w-]+): *(.*?)\s*$", text.partition("\n\n")[0], re.MULTILINE)

    def _values(self, header: str) -> list[str]:
        return [value for key, value in self._headers if key.lower() == header]

    @property
    def distribution(self) -> str:
        return _canonical(next(iter(self._values("name")), self.entry.module))

    @property
    def version(self) -> str:
        return next(iter(self._values("version")), "")

    @property
    def requirements(self) -> list[str]:
        return self._values("requires-dist")

    def __str__(self) -> str:
        return f"{self.distribution} {self.version}".strip()


def claims(group: str = PROJECT) -> dict[str, list[Claim]]:
    """The claims to each backend's name, or each library's, in the order of `sys.path`."""
    return _all_claims()[group]


@cache
def _all_claims() -> dict[str, dict[str, list[Claim]]]:
    from importlib_metadata import distributions  # It is slow to import.

    found: dict[str, dict[str, list[Claim]]] = {PROJECT: {}, LIBRARIES: {}}
    # A folder that is missing would be tried as a zip file, which takes longer than the whole scan.
    for source in distributions(path=[folder for folder in sys.path if os.path.exists(folder or ".")]):
        for entry in source.entry_points:
            if entry.group in found:
                name = entry.name.lower() if entry.group == PROJECT else entry.name
                found[entry.group].setdefault(name, []).append(Claim(entry, source))
    return found


def choose_claim(name: str, group: str = PROJECT) -> Claim:
    """Return the claim to load. Raise `PluginError` if several distributions make one and none is chosen."""
    # A distribution that is on the path twice counts once, as it is first found.
    rivals: dict[str, Claim] = {}
    for claim in claims(group)[name]:
        rivals.setdefault(claim.distribution, claim)
    if len(rivals) == 1:
        return claims(group)[name][0]
    variable = f"INFINIRT_PLUGIN_{name.upper().replace('-', '_')}"
    chosen = rivals.get(_canonical(os.environ.get(variable, "").strip()))
    if chosen is None:
        raise PluginError(f"{' and '.join(sorted(rivals))} claim this name; set {variable} to the one to use")
    imported = next(claim for claim in rivals.values() if claim.entry.module == chosen.entry.module)
    if imported.source.locate_file("") != chosen.source.locate_file(""):
        raise PluginError(
            f"{variable} names {chosen.distribution}, but Python finds {chosen.entry.module} in "
            f"{imported.distribution} first; uninstall that"
        )
    return chosen


def shadowed_by(chosen: Claim) -> tuple[str, ...]:
    """List the other distributions and versions that claim the same name."""
    others = dict.fromkeys(map(str, claims()[chosen.entry.name.lower()]))
    return tuple(other for other in others if other != str(chosen))


def check_core_version(claim: Claim) -> None:
    """Raise `IncompatiblePluginError` if the distribution requires another version of the core."""
    for text in claim.requirements:
        if claim.distribution != _CORE and _canonical(text).startswith(_CORE) and not _is_met(text):
            raise IncompatiblePluginError(f"{claim} requires {text}, and this core is {_core_version()}")


def _is_met(text: str) -> bool:
    core = _core_version()
    if not core or _is_plainly_met(text, core):
        return True
    from packaging.requirements import Requirement

    requirement = Requirement(text)
    applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
    if _canonical(requirement.name) != _CORE or not applies:
        return True
    return requirement.specifier.contains(core, prereleases=True)


def _is_plainly_met(requirement: str, core: str) -> bool:
    """Accept the usual `~=0.3` or `>=0.2` without `packaging`, which is slow to import."""
    wanted = re.fullmatch(rf"{_CORE}[~>]=(\d+)\.(\d+)(\.dev0)?", requirement)
    found = re.fullmatch(r"(\d+)\.(\d+)(?:\.\d+)*(.*)", core)
    if not wanted or not found or wanted[1] != found[1]:
        return False
    if wanted[2] == found[2]:
        return bool(wanted[3]) or not found[3]  # A pre-release comes before its release.
    return int(found[2]) > int(wanted[2])


@cache
def _core_version() -> str:
    """Return the installed core's version, or "" if it runs from a folder that was never installed."""
    return next((claim.version for claim in claims().get("cpu", ()) if claim.distribution == _CORE), "")


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
