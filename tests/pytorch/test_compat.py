"""Releases of PyTorch that are too old, too new, or lack a private name."""

import ast

import pytest
import torch

from infinirt_core.libraries.torch import compat
from tests.support import ROOT, run_script

PROGRAM = """
import sys, warnings, torch
warnings.simplefilter("error", RuntimeWarning)
warnings.simplefilter("ignore", rt.EagerWarning)
exec(sys.argv[1])
dev = rt.device("cpu")
stream, x, source = dev.stream(), torch.zeros(4), dev.full(2, 3.0)
with stream.capture() as graph:
    stream.fill(x, 0)
    stream.copy(x[:2], source)
graph.launch(stream)
stream.synchronize()
graphed = rt.graphed(torch.nn.ReLU())
assert all(graphed(x).tolist() == [3, 3, 0, 0] for _ in range(3))
print(*graphed.stats().reasons)
"""


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("del torch._C._dynamo.eval_frame._FrameAction", "has no torch._C._dynamo.eval_frame._FrameAction"),
        ("del torch._C._storage_Use_Count", "has no torch._C._storage_Use_Count"),
        ("torch.__version__ = '2.9.1+cu128'", "needs PyTorch 2.11"),
        ("torch.__version__ = '3.0.0a0+git1'", "INFINIRT_TRUST_TORCH=1"),
    ],
)
def test_calls_run_eagerly_and_say_why_and_our_own_captures_work(change, reason):
    assert reason in run_script(PROGRAM, change)


def test_pytorchs_work_is_refused_where_it_cannot_be_watched():
    script = """
    import pytest, torch
    del torch._C._push_on_torch_dispatch_stack
    stream, x = rt.device("cpu").stream(), torch.zeros(4)
    with pytest.raises(rt.CaptureError, match="add cannot be captured, since .*_push_on"), stream.capture():
        x + 1
    print((x + 1).tolist())
    """
    assert run_script(script) == "[1.0, 1.0, 1.0, 1.0]"


def test_no_other_file_has_a_private_name_of_pytorchs():
    folder, found = ROOT / "infinirt_core/libraries/torch", []
    trees = {path: ast.parse(path.read_text()) for path in folder.rglob("*.py") if path.name != "compat.py"}
    attributes = [(path, each) for path, tree in trees.items() for each in ast.walk(tree)]
    ours = {each.attr for _, each in attributes if isinstance(getattr(each, "ctx", None), ast.Store) and hasattr(each, "attr")}  # fmt: skip
    ours |= {each.id for _, each in attributes if isinstance(each, ast.Name)} - {"_C"}
    ours |= {each.name for _, each in attributes if isinstance(each, ast.FunctionDef)}
    for path, node in attributes:
        name = node.attr if isinstance(node, ast.Attribute) else ""
        is_private = name.startswith("_") and not name.endswith("__") and name not in ours | {"_getframe", "_current_frames"}  # fmt: skip
        text = getattr(node, "module", None) or getattr(node, "value", "")
        if is_private or (isinstance(text, str) and text.startswith("torch.") and "._" in text):
            found.append(f"{path.name}:{node.lineno}")
    assert found == []


def test_this_release_has_every_name():
    assert compat.OBSTACLE == "", torch.__version__
