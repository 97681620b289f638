"""Runs PyTorch's own samples of every operator through `rt.graphed`, and compares with the plain call.

    python -m tests.pytorch.operators [PART PARTS [SAMPLES]]     It needs a GPU and the expecttest package.

Each call must give the plain call's dtypes, strides and bits, and make its writes, whether it is replayed or not.
"""

import contextlib
import sys
import warnings
from collections import Counter
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import infinirt_core as rt
from tests.pytorch.support import have_same_bits

# Their values are whatever the memory held.
UNINITIALISED = ("empty", "new_empty", "resize_", "resize_as_")


@contextlib.contextmanager
def mode_of(grad_mode, is_autocast):
    with grad_mode(), torch.autocast("cuda", enabled=is_autocast):
        yield


def copy_of(tensor):
    """It has the same strides and offset, in a storage of its own."""
    if tensor.layout is not torch.strided:
        return tensor.clone()
    copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return copy.set_(tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride())


def outcome(call, given):
    args, kwargs = tree_map_only(torch.Tensor, copy_of, given)
    torch.manual_seed(0)
    leaves = tree_leaves([call(*args, **kwargs), args, kwargs])
    return [each.to_dense() if torch.is_tensor(each) else repr(each) for each in leaves]


def layouts(leaves):
    """An axis of one element may have any stride."""
    return [
        (each.dtype, each.device, each.shape, [step for size, step in zip(each.shape, each.stride(), strict=True) if size > 1 and each.numel()])
        if torch.is_tensor(each) else each
        for each in leaves
    ]  # fmt: skip


def check(function, given, has_values):
    """Return "replayed" or "eager", or nothing if PyTorch itself refuses the sample."""
    try:
        expected = outcome(function, given)
    except Exception:
        return ""
    has_values = has_values and all(have_same_bits(outcome(function, given), expected) for _ in range(2))
    graphed = rt.graphed(function)
    for call in range(3):
        found = outcome(graphed, given)
        assert layouts(found) == layouts(expected), f"call {call}: {layouts(found)} for {layouts(expected)}"
        assert not has_values or have_same_bits(found, expected), f"call {call} has other bits"
    return "replayed" if graphed.stats().replays else "eager"


def plain_operator(info):
    """`rt.graphed` reads a function's signature, which a sample need not fit."""
    operator = info.op
    if info.name.endswith("_flash_attention_forward"):  # It leaves its other results unwritten.
        return lambda *args, **kwargs: operator(*args, **kwargs)[:2]
    return lambda *args, **kwargs: operator(*args, **kwargs)


def sweep(checks_of, part, parts):
    """Run one part of the catalogue, and return whether any check failed.

    `checks_of(info)` gives an operator's labelled checks, or None to skip it. A check names its outcomes.
    """
    # Some of cuDNN's kernels add atomically, and may agree three times by chance.
    torch.backends.cudnn.deterministic = True
    from torch.testing._internal import common_methods_invocations as catalogue

    warnings.simplefilter("ignore")
    # The catalogue seeds random operators inside the call, which would keep them eager.
    catalogue.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)
    counts = Counter()
    for info in catalogue.op_db[int(part) :: int(parts)]:
        checks, failures = checks_of(info), []
        if checks is None:
            continue
        for label, run in checks:
            try:
                counts.update(run())
            except Exception as error:
                failures.append(f"{label}: {error!r:.500}")
        if failures:
            counts["failed"] += len(failures)
            print(f"FAILED {info.name} {info.variant_test_name} x{len(failures)} {failures[0]}", flush=True)
        counts["operators"] += 1
    del counts[""]
    print(dict(counts))
    return bool(counts["failed"])


def check_under(grad_mode, is_autocast, info, sample):
    given = (sample.input, *sample.args), sample.kwargs
    with mode_of(grad_mode, is_autocast):
        return [check(plain_operator(info), given, not info.name.startswith(UNINITIALISED))]


def checks_in_every_mode(most_samples, info):
    modes = [(grad, autocast) for grad in (torch.no_grad, torch.inference_mode) for autocast in (False, True)]
    supported = info.supported_dtypes("cuda")
    preferred = [each for each in (torch.float32, torch.float16, torch.int64, torch.complex64, torch.bool) if each in supported]  # fmt: skip
    for grad_mode, is_autocast in modes if preferred else ():
        # Autocast's rules show on half precision, and its casts on single.
        with_complex = [each for each in preferred[1:] if each.is_complex]
        for dtype in preferred[:2] if is_autocast else [preferred[0], *with_complex]:
            samples = list(info.sample_inputs("cuda", dtype))
            label = f"{grad_mode.__name__} {is_autocast=} {dtype}"
            for sample in samples[:: max(len(samples) // most_samples, 1)]:
                yield label, partial(check_under, grad_mode, is_autocast, info, sample)


def main(part=0, parts=1, most_samples=6):
    return sweep(partial(checks_in_every_mode, int(most_samples)), part, parts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
