"""Runs the sample in graphs.md on the CPU, for the output and the drawing that the page shows."""

import io
import textwrap
from contextlib import redirect_stdout

from tests.docs.pages import blocks
from tests.support import ROOT

DRAWING = ROOT / "docs/explain.svg"
FILE = "step.py"


def run_sample():
    """What it prints, and its variables. The page's first block sets it up."""
    setup, *rest = [code for _, code in blocks(ROOT / "docs/graphs.md")]
    (sample,) = [code for code in rest if code.startswith(f"# {FILE}")]
    exec(setup.replace('rt.device(require="compile")', 'rt.device("cpu")'), scope := {})
    with redirect_stdout(io.StringIO()) as printed:
        exec(compile(sample, FILE, "exec"), scope)
    return printed.getvalue(), scope


def explanation():
    return "\n" + textwrap.indent(run_sample()[0], "    ")


def drawing():
    return run_sample()[1]["drawing"].svg()
