"""Finds the user's file and line for each captured node, faster than `calling_line` can."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cython.cimports.libc.string import memset

from infinirt_core._graph.nodes import OWN_CODE, calling_line

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graph.record.lines import (
        KNOWN_LINES,
        KnownLine,
        KnownLines,
        code_of,
        current_frame,
        instruction_of,
        line_of,
    )

    from infinirt_core import cython_types as cython
else:
    import cython

# The code object that was last found to be the user's, and its file.
_user_code = cython.declare(object, None)
_user_file = cython.declare(str, "")
# Lines of that code, by instruction. Python finds each by reading the line table from its start.
_known_lines = cython.declare(KnownLines)


def locate_caller(line: cython.p_int) -> str:
    """Return the file, and set `line`. Compiled code has no frames, so the innermost is the likeliest."""
    global _user_code, _user_file
    frame = current_frame()
    if frame != cython.NULL:
        code = code_of(frame)
        if code is not _user_code and not code.co_filename.startswith(OWN_CODE):
            memset(_known_lines, 0, cython.sizeof(KnownLines))
            _user_file, _user_code = code.co_filename, code
        if code is _user_code:
            instruction: cython.int = instruction_of(frame)
            known: cython.pointer[KnownLine] = _known_lines + ((instruction >> 1) & (KNOWN_LINES - 1))
            if known.instruction != instruction or not known.line:
                known.instruction, known.line = instruction, line_of(frame)
            line[0] = known.line
            return _user_file
    file, line[0] = calling_line()
    return file
