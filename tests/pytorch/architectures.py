"""Calls transformers' base architectures through `rt.graphed`, and counts those that replay.

    python -m tests.pytorch.architectures [NAME ...] [--stride N] [--emulate]

Each is built from its default configuration, made shallow and narrow, with random weights. Every call has fresh inputs,
and must give the plain call's bits. One that does not run plainly on text, images or audio is left out of the share.

An architecture replays if its last calls leave less than half of the plain call's ATen operations to PyTorch. PyTorch's
profiler counts them, since a dispatch mode would itself stop replay. Only the outermost operations count, and no views.
Copies into a graph and out of it count against us.

On the emulation the device is the CPU, so host tensors and host draws are no obstacle there.
"""

import argparse
import inspect
import os
import sys
import warnings
from collections import Counter
from contextlib import suppress
from functools import cache
from importlib import import_module
from multiprocessing.connection import wait
from time import monotonic

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from tests.benchmarks.harness import forking
from tests.pytorch.support import have_same_bits

BATCH, LENGTH, VOCABULARY, MOST_WEIGHTS, COUNTED_CALLS = 2, 16, 1024, 150e6, 2
DEPTHS = (
    "num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers", "num_encoder_layers", "num_decoder_layers",
    "depth",
)  # fmt: skip
# The most of each, where a configuration has it.
LIMITS = {
    "vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY, "intermediate_size": 256, "ffn_dim": 256,
    "ffn_hidden_size": 256, "d_ff": 256, "encoder_ffn_dim": 256, "decoder_ffn_dim": 256, "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64, "num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8,
    "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "image_size": 224,
}  # fmt: skip
REPLAYS, EAGER, WRONG, FAILED, LEFT_OUT = "replays", "eager", "WRONG", "FAILED", "left out"
EMULATED = "emulated replay"


def number(config, name):
    value = getattr(config, name, None)
    return value if type(value) is int else 0


def change(config, name, value):
    with suppress(AttributeError, NotImplementedError):  # It is derived from others.
        setattr(config, name, value)


def make_shallow(config):
    depth = number(config, "num_hidden_layers")
    for name, value in list(vars(config).items()):
        is_per_layer = isinstance(value, list | tuple) and len(value) == depth > 2
        if is_per_layer and not hasattr(config, "depths"):  # A hybrid keeps two kinds of layer.
            other = next((each for each in value if each != value[0]), value[0])
            change(config, name, type(value)([value[0], other]))
    if isinstance(depths := getattr(config, "depths", None), list | tuple):  # Of each stage.
        change(config, "depths", [min(each, 2) for each in depths])
    for name in DEPTHS:
        if number(config, name) > 2:
            change(config, name, 2)


def make_narrow(config):
    """Heads keep their size, which rotary embeddings depend on."""
    width, heads, shared = (number(config, each) for each in ("hidden_size", "num_attention_heads", "num_key_value_heads"))  # fmt: skip
    if width and heads > 2:
        change(config, "hidden_size", 2 * (number(config, "head_dim") or width // heads))
        for name in ("num_attention_heads", "decoder_attention_heads"):
            if number(config, name):
                change(config, name, 2)
        if shared:
            change(config, "num_key_value_heads", 2 if shared == heads else 1)


def make_tables_small(config):
    for name, most in LIMITS.items():
        if number(config, name) > most:
            change(config, name, most)
    for name in list(vars(config)):
        if name.endswith(("token_id", "token_index")) and number(config, name) >= VOCABULARY:
            change(config, name, VOCABULARY - 1)


def with_parts(config):
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from with_parts(value)


def build(name, steps, place):
    config = transformers.AutoConfig.for_model(name)
    for part in with_parts(config):
        for step in steps:
            step(part)
    with torch.device("meta"):
        weights = transformers.AutoModel.from_config(config).num_parameters()
    if weights > MOST_WEIGHTS:
        raise MemoryError(f"it still has {weights / 1e6:.0f} million weights")
    return transformers.AutoModel.from_config(config).to(place).eval()


def input_makers(model):
    """Functions that give fresh keyword arguments, with the most kinds of input first."""
    parameters, parts = inspect.signature(model.forward).parameters, list(with_parts(model.config))

    def setting(*names, default):
        return next(
            (found for name in names for part in parts if (found := getattr(part, name, None))), default
        )

    def tokens(length=LENGTH):
        return torch.randint(3, min(setting("vocab_size", default=100), 100), (BATCH, length))

    def text():
        """As a tokenizer pads it."""
        lengths = torch.tensor([LENGTH, *torch.randint(LENGTH // 2, LENGTH, (BATCH - 1,))])
        mask = (torch.arange(LENGTH) < lengths[:, None]).long()
        return {"input_ids": tokens()} | ({"attention_mask": mask} if "attention_mask" in parameters else {})

    def noise(name, *shape):
        return [lambda: {name: torch.randn(BATCH, *shape)}] if name in parameters else []

    size, channels = setting("image_size", default=224), setting("num_channels", default=3)
    picture = (channels, *(size if isinstance(size, list | tuple) else (size, size))[-2:])
    bins = setting("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    frames = setting("max_source_positions", default=100)
    signals = [
        *noise("pixel_values", *picture),
        *noise("pixel_values", setting("num_frames", default=2), *picture),
        *noise("pixel_values_videos", 2, *picture),
        *noise("input_values", 4000),
        *noise("input_values", 1, 4000),
        *noise("input_values", setting("max_length", default=100), bins),
        *noise("input_features", 100, bins),
        *noise("input_features", bins, 2 * frames),
    ]
    texts = [text] if "input_ids" in parameters else []
    targets = lambda: {"decoder_input_ids": tokens(4)} if "decoder_input_ids" in parameters else {}
    choices = [[*texts, each] for each in signals if texts] + [[each] for each in texts + signals]
    return [
        lambda makers=makers: {key: value.to(model.device) for make in [*makers, targets] for key, value in make().items()}
        for makers in choices
    ]  # fmt: skip


def smallest_that_runs(name, place):
    failure = TypeError("it takes no text, images or audio")
    for steps in (
        [make_shallow, make_tables_small, make_narrow],
        [make_shallow, make_tables_small],
        [make_tables_small, make_narrow],
        [],
    ):
        try:
            model = build(name, steps, place)
        except Exception as error:
            failure = error if steps[:1] == [make_shallow] else failure
            continue
        if not (makers := input_makers(model)):
            break
        for make in makers:
            try:
                model(**make())
                return model, make
            except Exception as error:
                failure = error
    raise failure


def tensors_in(value):
    """Those of a returned cache too."""
    if torch.is_tensor(value):
        return [value]
    if isinstance(value, transformers.Cache) or type(value).__module__ == transformers.Cache.__module__:
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    return [each for item in value for each in tensors_in(item)] if isinstance(value, list | tuple) else []


@cache
def is_view(name):
    packet = getattr(torch.ops.aten, name.removeprefix("aten::"), None)
    return packet is not None and any(getattr(packet, each).is_view for each in packet.overloads())


def count_operations(events):
    return sum(
        not is_view(each.name) if each.name.startswith("aten::") else count_operations(each.children)
        for each in events
        if each.name != EMULATED
    )


def profiled(function, given, seed):
    """The result's tensors, and the number of ATen operations that this thread ran for them."""
    torch.manual_seed(seed)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function(**given)
    return tensors_in(result), count_operations(profile.profiler.kineto_results.experimental_event_tree())


def unprofiled(function, given, seed):
    torch.manual_seed(seed)
    return tensors_in(function(**given)), 0


def compare(model, make, calls):
    import infinirt_core as rt

    graphed, plain_operations, left, is_repeatable = rt.graphed(model), 0, 0, True
    for call, given in enumerate([make() for _ in range(calls + COUNTED_CALLS)]):
        if call == calls:
            before = graphed.stats()
        run = profiled if call >= calls else unprofiled
        (expected, theirs), (found, ours) = run(model, given, call), run(graphed, given, call)
        plain_operations, left = plain_operations + theirs, left + ours
        if is_repeatable and not (len(found) == len(expected) and have_same_bits(found, expected)):
            # Atomic additions make some plain calls differ from one another.
            is_repeatable = all(have_same_bits(unprofiled(model, given, call)[0], expected) for _ in range(8))
            if is_repeatable:
                return WRONG, f"call {call} has other bits"
        if not is_repeatable:
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
    share = max(1 - left / plain_operations, 0)
    reasons = Counter(graphed.stats().reasons) - Counter(before.reasons)
    notes = [f"{share:.0%} of {plain_operations // COUNTED_CALLS} operations in graphs, on {' '.join(given)}"]
    notes += ["plain calls differ in their bits"] * (not is_repeatable)
    notes += [reason.rpartition("site-packages/")[2] for reason, _ in reasons.most_common(1)]
    return REPLAYS if share > 0.5 else EAGER, "; ".join(notes)


def pytorch_captures(model, given):
    try:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model(**given)
        graph.replay()
        torch.cuda.synchronize()
    except Exception:
        return False
    return True


def emulate():
    """The emulation replays by running operations, which must not be counted."""
    from tests.pytorch import emulation

    emulation.install()
    emulation._run_again = torch.profiler.record_function(EMULATED)(emulation._run_again)


def one_line(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def examine(name, options, pipe):
    """In a process of its own. Each message replaces the last, so a crash leaves the one that applies."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.deterministic = True
    torch.manual_seed(0)
    try:
        model, make = smallest_that_runs(name, "cpu" if options.emulate else "cuda")
    except Exception as error:
        return pipe.send((LEFT_OUT, one_line(error), None))
    pipe.send((FAILED, None, None))
    if options.emulate:
        emulate()
    try:
        verdict = compare(model, make, options.calls)
    except Exception as error:
        verdict = FAILED, one_line(error)
    pipe.send((*verdict, None if options.emulate else False))
    if not options.emulate:  # Last, since a capture that fails can leave the process unusable.
        pipe.send((*verdict, pytorch_captures(model, make())))


def outcomes(names, options):
    """Each name, its verdict, a note, and whether PyTorch captures it, as they finish."""
    for module in (
        "transformers.modeling_utils",
        "transformers.modeling_layers",
        "transformers.generation.utils",
    ):
        import_module(module)
    if options.emulate:
        import_module("tests.pytorch.emulation")
    context, waiting, running = forking(not options.emulate), names[::-1], {}
    while waiting or running:
        while waiting and len(running) < options.processes:
            name, (pipe, theirs) = waiting.pop(), context.Pipe(duplex=False)
            process = context.Process(target=examine, args=(name, options, theirs), daemon=True)
            process.start()
            theirs.close()
            running[process] = name, pipe, monotonic() + options.seconds
        wait([process.sentinel for process in running], timeout=1)
        for process, (name, pipe, deadline) in list(running.items()):
            if (is_late := process.is_alive()) and monotonic() < deadline:
                continue
            process.kill()
            process.join()
            del running[process]
            verdict, note, is_captured = LEFT_OUT, None, None
            with pipe, suppress(EOFError):
                while pipe.poll():
                    verdict, note, is_captured = pipe.recv()
            ending = (
                f"it took over {options.seconds:g} s"
                if is_late
                else f"it ended with status {process.exitcode}"
            )
            yield name, verdict, note or ending, is_captured


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.pytorch.architectures",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help="model types, such as bert; all by default")
    parser.add_argument("--stride", type=int, default=1, help="take every Nth, in alphabetical order")
    parser.add_argument("--start", type=int, default=0, help="the first to take")
    parser.add_argument("--calls", type=int, default=5, help="calls before those that are counted")
    parser.add_argument("--seconds", type=float, default=60, help="the limit for each")
    parser.add_argument("--processes", type=int, default=max(len(os.sched_getaffinity(0)) - 2, 1))
    parser.add_argument("--emulate", action="store_true", help="capture and replay on the CPU")
    options = parser.parse_args()
    # PyTorch's usual check starts CUDA, which a fork cannot inherit.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["HF_HUB_OFFLINE"] = "1"
    if not options.emulate and not torch.cuda.is_available():
        parser.error("there is no GPU; pass --emulate")
    if unknown := set(options.names) - set(MODEL_MAPPING_NAMES):
        parser.error(f"transformers has no {', '.join(sorted(unknown))}")
    names = (options.names or sorted(MODEL_MAPPING_NAMES))[options.start :: options.stride]
    counts, captured = Counter(), {}
    for name, verdict, note, is_captured in outcomes(names, options):
        peer = {None: "", True: "torch.cuda.graph captures it; ", False: "torch.cuda.graph fails; "}[
            is_captured
        ]
        print(f"{name:<35} {verdict:<9} {peer}{note}", flush=True)
        counts[verdict] += 1
        if is_captured:
            captured[name] = verdict
    ran = len(names) - counts[LEFT_OUT]
    print(f"{counts[REPLAYS]} of {ran} replay ({counts[REPLAYS] / max(ran, 1):.1%}): {dict(counts)}")
    if not options.emulate:
        behind = [name for name, verdict in captured.items() if verdict != REPLAYS]
        print(
            f"torch.cuda.graph captures {len(captured)}, of which these do not replay: {' '.join(behind) or 'none'}"
        )
    return bool(counts[WRONG] or counts[FAILED] or not ran)


if __name__ == "__main__":
    sys.exit(main())
