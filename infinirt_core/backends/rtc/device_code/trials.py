"""Compiles less and less of a source, until that succeeds or only device code is at fault."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from infinirt_core.backends.rtc.device_code.catalog import Catalog
from infinirt_core.backends.rtc.device_code.conditions import check_conditions
from infinirt_core.backends.rtc.device_code.editing import UNDEFINED, edited
from infinirt_core.backends.rtc.device_code.outline import Declaration
from infinirt_core.backends.rtc.device_code.selection import Cut, Rejection, Selection
from infinirt_core.backends.rtc.diagnostics import failure, joined, read_log
from infinirt_core.backends.rtc.headers import Includes
from infinirt_core.backends.rtc.lexing import words_in
from infinirt_core.backends.rtc.substitutes import MISSING
from infinirt_core.plugin.errors import CompileError

_PLACEHOLDER_CALL = re.compile(rf'^[^\n]*"[\w:]*?{UNDEFINED}(\d+)[^\n]*', re.MULTILINE)
_QUOTED = re.compile(r'"([^"\n]+)"')
# A missing header is the likely cause of these.
_UNKNOWN_NAME = re.compile(
    "is undefined|has no member|must be a class|is not a t|#error directive: (?!cannot)"
)


class _Logged(Protocol):
    @property
    def log(self) -> str: ...


_Built = TypeVar("_Built", bound=_Logged)


class DeviceCode:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        # A successful compilation adds what it found, so that the next starts from there.
        self._rejected = dict(self._launchers())

    def compile(
        self, expressions: Sequence[str], attempt: Callable[[Includes, bytes, Mapping[str, bytes]], _Built]
    ) -> _Built:
        """Compile the source without its host code.

        `attempt` compiles one edited form of the source, with edited forms of the user's headers by path.
        """
        wanted, rejected = words_in(" ".join(expressions).encode(errors="replace")), dict(self._rejected)
        while True:
            selection = Selection(self.catalog, wanted, rejected)
            texts = {path: edited(file, selection) for path, file in self.catalog.files.items()}
            try:
                built = attempt(self.catalog.includes, texts.pop(""), texts)
            except CompileError as error:
                if not (more := selection.rejections(read_log(str(error)))):
                    raise failure(self._after_causes(str(error), rejected), error.code) from None
                rejected |= more
            else:
                check_conditions(selection, MISSING.findall(built.log))
                self._rejected = rejected
                return built

    def _launchers(self) -> Iterator[tuple[Declaration, Rejection]]:
        """Find the functions that launch kernels, which are left out with no trial.

        NVRTC may crash as it recovers from the many errors of host code.
        """
        for each in self.catalog.declarations:
            has_device_branch = b"__CUDA_ARCH__" in each.file.lines[each.start : each.end]
            if each.body and not has_device_branch and self.catalog.calls_runtime(each):
                place = self.catalog.place(each.file, each.start)
                yield (
                    each,
                    Rejection(
                        Cut.PLACEHOLDER, f"{place}: error: this function calls the host's CUDA runtime"
                    ),
                )

    def _after_causes(self, log: str, rejected: Mapping[Declaration, Rejection]) -> str:
        """The log, after the errors of what was left out and then proved to be needed."""
        causes: list[str] = []

        def reworded(call: re.Match[str]) -> str:
            function = self.catalog.declarations[int(call[1])]
            causes.append(rejected[function].error)
            name = b"".join(function.syntax.names).decode()
            return f'error: device code calls "{name}", which does not compile for the device'

        log = _PLACEHOLDER_CALL.sub(reworded, log)
        errors = [*causes, *(each.text for each in read_log(log) if each.is_error)]
        for error in errors:
            names = words_in(" ".join(_QUOTED.findall(error.partition("\n")[0])).encode())
            for cause in sorted(
                {rejected[each].error for each in self.catalog.named(names) if each in rejected}
            ):
                if cause not in errors:
                    errors.append(cause)
                    causes.append(cause)
        missing = MISSING.findall(log) if _UNKNOWN_NAME.search("".join(errors)) else []
        return joined(
            [*(f'error: cannot open source file "{name}"' for name in missing), *reversed(causes), log]
        )
