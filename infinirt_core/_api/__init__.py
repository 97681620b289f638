"""The public classes and functions."""

from importlib.util import find_spec

if (spec := find_spec(".stream", __name__)) and str(spec.origin).endswith(".py"):
    raise ImportError(
        f"this is infinirt's source ({spec.origin}), and it is not built for this Python: "
        "run `pip install -e .` in the clone, or start Python outside it"
    )
