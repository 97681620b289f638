"""Reads PTX: a module's kernels, their parameters, and their statements."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property

from infinirt_core.plugin import ParamInfo

# What INFINIRT_WAIT() leaves in the PTX: a comment, so that the kernel itself is unchanged.
WAIT_MARK = "// infinirt.wait"
WAIT = "griddepcontrol.wait;"

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ENTRY = re.compile(r"(?:\.visible\s+|\.weak\s+)?\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)\{")
_PARAM = re.compile(
    r"\.(?P<type>[usfb])(?P<bits>8|16|32|64)\b.*?(?P<name>[\w$]+)\s*(?:\[(?P<count>\d+)\])?\s*$", re.S
)
_STATEMENT = re.compile(r"[\w$]+\s*:(?!:)|[{}]|[^;{}\s][^;]*;")
_GLOBAL = re.compile(r"^\s*(?:\.\w+\s+)?\.global\b[^;=]*?([\w$]+)\s*(?:\[[^\]]*\]\s*)*[=;]", re.MULTILINE)
_COMPILERS_CONSTANT = re.compile(r"\$str|__cudart|__unnamed|__const|.*(?:__PRETTY_FUNCTION__|__func__)")
_STATEFUL_CALLS = ("vprintf", "malloc", "free")


@dataclass(frozen=True)
class Entry:
    """A kernel. `directives` stand between its parameters and its body."""

    name: str
    parameters: str
    directives: str
    body: str

    @cached_property
    def _declared(self) -> list[re.Match[str]]:
        return [found for part in self.parameters.split(",") if (found := _PARAM.search(part))]

    @property
    def param_names(self) -> list[str]:
        return [param["name"] for param in self._declared]

    @property
    def params(self) -> tuple[ParamInfo, ...]:
        return tuple(map(self._describe, self._declared))

    def statements(self) -> list[str]:
        """Instructions and declarations, labels, and the braces of scopes."""
        return _STATEMENT.findall(self.body)

    def _describe(self, param: re.Match[str]) -> ParamInfo:
        size = int(param["bits"]) // 8 * int(param["count"] or 1)
        if param["type"] == "f":
            return ParamInfo(size, ("float",))
        loads = re.findall(rf"ld\.param\S*\s+(%\w+),\s*\[{re.escape(param['name'])}\]", self.body)
        if any(re.search(rf"cvta\.to\.global\.u64\s+%\w+,\s*{register};", self.body) for register in loads):
            return ParamInfo(size, ("pointer",))
        if param["type"] == "b":
            return ParamInfo(size)
        return ParamInfo(size, ("pointer", "integer") if size == 8 else ("integer",))


class Ptx:
    """A module: its kernels, and in `common` all else (the header, variables and functions)."""

    def __init__(self, text: str) -> None:
        text = _COMMENT.sub(lambda comment: WAIT * (comment[0].strip() == WAIT_MARK), text)
        self.digest = hashlib.sha256(text.encode()).hexdigest()
        self.entries: dict[str, Entry] = {}
        outside, position = [], 0
        while head := _ENTRY.search(text, position):
            end = _closing_brace(text, head.end())
            self.entries[head[1]] = Entry(head[1], head[2] or "", head[3], text[head.end() : end])
            outside.append(text[position : head.start()])
            position = end + 1
        self.common = "".join([*outside, text[position:]])

    def is_stateful(self, entry: Entry) -> bool:
        """Whether the kernel may touch a variable of the module, print, or use the device's heap."""
        variables = [name for name in _GLOBAL.findall(self.common) if not _COMPILERS_CONSTANT.match(name)]
        code = entry.body
        if re.search(r"\bcall\b", code):
            code += re.sub(r"\.extern\s+\.func[^;]*;", "", _GLOBAL.sub("", self.common))
        return not set(re.findall(r"[\w$]+", code)).isdisjoint([*variables, *_STATEFUL_CALLS])


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return len(text)
