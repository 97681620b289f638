"""Differentiates PyTorch's own samples of every operator through `rt.graphed`, and compares with the plain call.

    python -m tests.pytorch.derivatives cpu|cuda [PART PARTS [SAMPLES]]     It needs the expecttest package.

The backward pass is inside the graphed function once, and after it once. The CPU stands in for a GPU.
"""

import sys
import warnings
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import infinirt_core as rt
from tests.pytorch import emulation
from tests.pytorch.operators import copy_of, plain_operator
from tests.pytorch.support import have_same_bits


def tracked_in(value):
    return [each for each in tree_leaves(value) if torch.is_tensor(each) and each.requires_grad]


def with_gradients(function):
    def call(*args, **kwargs):
        results = tracked_in(function(*args, **kwargs))
        weights = [torch.full_like(each, 0.37) + each.detach().nan_to_num().sin() for each in results]
        gradients = torch.autograd.grad(results, tracked_in([args, kwargs]), weights, allow_unused=True)
        return [each.detach() for each in results], gradients

    return call


def outcome(call, given):
    args, kwargs = tree_map_only(
        torch.Tensor, lambda each: copy_of(each.detach()).requires_grad_(each.requires_grad), given
    )
    torch.manual_seed(0)
    return [each.to_dense() for each in tree_leaves(call(*args, **kwargs)) if each is not None]


def check(function, given):
    """Yield "replayed" or "eager" for each way, unless PyTorch refuses the sample or varies by itself."""
    try:
        expected = outcome(plain := with_gradients(function), given)
    except Exception:
        return
    if not all(have_same_bits(outcome(plain, given), expected) for _ in range(2)):
        return
    whole, forward = rt.graphed(plain), rt.graphed(function)
    for name, graphed, call in (("inside", whole, whole), ("after", forward, with_gradients(forward))):
        for number in range(5):
            assert have_same_bits(outcome(call, given), expected), f"{name}: call {number} has other bits"
        yield "replayed" if graphed.stats().replays else "eager"


def main(place, part=0, parts=1, most_samples=3):
    torch.backends.cudnn.deterministic = True
    from torch.testing._internal import common_methods_invocations as catalogue

    warnings.simplefilter("ignore")
    if place == "cpu":
        emulation.install()
    catalogue.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)
    counts = Counter()
    for info in catalogue.op_db[int(part) :: int(parts)]:
        if not (info.supports_autograd and torch.float32 in info.supported_backward_dtypes(place)):
            continue
        if place == "cpu" and info.variant_test_name == "reduction_no_dim":
            continue  # Only the CPU has a second formula for it, which differs in the signs of zeros.
        samples, failures = list(info.sample_inputs(place, torch.float32, requires_grad=True)), []
        for sample in samples[:: -max(len(samples) // int(most_samples), 1)]:
            try:
                counts.update(check(plain_operator(info), ((sample.input, *sample.args), sample.kwargs)))
            except Exception as error:
                failures.append(f"{error!r:.300}")
        if failures:
            counts["failed"] += len(failures)
            print(f"FAILED {info.name} {info.variant_test_name} x{len(failures)} {failures[0]}", flush=True)
        counts["operators"] += 1
    print(dict(counts))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
