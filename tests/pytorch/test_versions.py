"""PyTorch's allocators, generators and graphs, which change with each release. No kernel's result is read,
so these tests also run over the stand-in driver."""

import gc
import threading
import weakref

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import infinirt_core as rt
from infinirt_core.libraries.torch import compat
from tests.pytorch.support import counts, reasons

MIB = 1 << 20
pytestmark = pytest.mark.usefixtures("cuda")


def call(graphed, *args, times=3):
    return [graphed(*args) for _ in range(times)][-1]


def on(stream):
    return torch.cuda.stream(torch.cuda.ExternalStream(stream.handle))


def reserved():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def widening(width=1024):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)).cuda()


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_the_release_has_every_private_name_and_each_of_its_settings_is_known():
    assert compat.OBSTACLE == ""
    words = ("cudnn", "cublas", "sdp", "blas_pref", "linalg", "deterministic", "carveout")
    # These tell nothing that another getter does not, or choose no kernel.
    known = "_get_cublas_allow_tf32 _get_cudnn_allow_tf32 _get_cudnn_batch_norm_reserve_space_size"
    with open(compat.__file__) as file:
        known += file.read()
    getters = [
        name for name in dir(torch._C) if name.startswith("_get_") and any(map(name.__contains__, words))
    ]
    assert [name for name in getters if name not in known] == []


@pytest.mark.parametrize("backend", ["inductor", "infinirt"])
def test_a_compiled_model_replays(backend):
    torch.compiler.reset()
    graphed = rt.graphed(torch.compile(widening(64).bfloat16(), backend=backend))
    call(graphed, torch.ones(4, 64, device="cuda", dtype=torch.bfloat16), times=6)
    assert counts(graphed)[0] == 1 and graphed.stats().replays >= 4, reasons(graphed)


def test_a_function_may_hand_a_tensor_to_another_stream():
    side = torch.cuda.Stream()

    def branches(x):
        main, large = torch.cuda.current_stream(), x + 1
        side.wait_stream(main)
        with torch.cuda.stream(side):
            product = large @ large
        large.record_stream(side)
        main.wait_stream(side)
        del large
        return (product + 1).relu()

    call(graphed := rt.graphed(branches), torch.ones(1024, 1024, device="cuda"))
    assert counts(graphed) == (1, 2, 1), reasons(graphed)
    reserved()


def test_each_graph_keeps_the_constants_that_it_uploaded():
    graphed, x = rt.graphed(lambda x, n: torch.tensor([n], device=x.device)), torch.ones(1, device="cuda")
    numbers = [1, 1, 5, 5, 1, 9, 9, 5, 1]
    assert [graphed(x, n).item() for n in numbers] == numbers and counts(graphed) == (3, 6, 3)


def test_a_streams_graph_has_a_workspace_of_its_own(gpu):
    stream, x = gpu.stream(), torch.ones(16, 16, device="cuda")
    with on(stream):
        x @ x
        with stream.capture() as kept:
            x @ x
        with stream.capture() as dropped:
            x + 1
    before = torch.cuda.memory_allocated()
    dropped.close()
    gpu.synchronize()
    assert before - torch.cuda.memory_allocated() < MIB
    streams = {each["stream"] for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] != (0, 0)}
    assert streams - {stream.handle}
    kept.launch(stream)


def test_each_replay_advances_the_generators_as_the_plain_call_does():
    own = torch.Generator("cuda")
    generators = own, torch.cuda.default_generators[0]
    function = lambda x: torch.rand(x.shape, device="cuda", generator=own) + torch.randn_like(x)
    graphed, x, offsets = rt.graphed(function), torch.ones(64, device="cuda"), []
    for each in (graphed, function):
        own.manual_seed(0), torch.manual_seed(0)
        call(each, x, times=5)
        offsets.append([generator.get_offset() for generator in generators])
    assert offsets[0] == offsets[1] and counts(graphed) == (1, 4, 1), reasons(graphed)


def test_a_pinned_temporary_is_never_given_to_another(monkeypatch):
    monkeypatch.setenv("INFINIRT_TRUST_STREAMS", "1")  # CUPTI takes no stand-in for the driver.
    addresses = []

    @torch.library.custom_op("infinirt_tests::add_table", mutates_args=())
    def add_table(x: torch.Tensor) -> torch.Tensor:
        table = torch.arange(256.0).pin_memory()
        addresses.append(table.data_ptr())
        return x + table.to(x.device, non_blocking=True)

    graphed = rt.graphed(lambda x: add_table(x), frozen=["addresses"])
    call(graphed, torch.ones(256, device="cuda"), times=4)
    torch.cuda.synchronize()
    others = [torch.ones(256).pin_memory() for _ in range(16)]
    assert graphed.stats().replays and addresses[-1] not in [each.data_ptr() for each in others], reasons(
        graphed
    )


def test_a_failed_capture_leaves_pytorch_usable():
    calls = threading.local()

    def function(x):
        y = x + torch.rand_like(x)
        if calls.waits:
            y.sum().item()
        return y

    graphed, x = rt.graphed(function, frozen=["calls"]), torch.ones(4, device="cuda")
    for calls.waits in (False, True, False, False, False):
        graphed(x)
    assert graphed.stats().captures == 1 and "reads a value" in reasons(graphed)
    reserved()


def test_a_call_follows_the_current_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    graphed = rt.graphed(lambda: torch.ones(4, 4, device="cuda").mm(torch.ones(4, 4, device="cuda")))
    for index in (0, 1, 0):
        with torch.cuda.device(index):
            assert call(graphed).device.index == index
    assert graphed.stats().captures == 2, reasons(graphed)


def test_another_thread_may_wait_for_the_device_during_a_capture():
    inside, faults = threading.Event(), []

    def wait():
        inside.wait()
        try:
            torch.cuda.synchronize()
        except Exception as error:
            faults.append(error)

    def function(x):
        inside.set()
        thread.join(0.2)
        return x + 1

    graphed = rt.graphed(function, frozen=["inside", "thread"])
    for _ in range(2):
        inside.clear()
        (thread := threading.Thread(target=wait)).start()
        graphed(torch.ones(4, device="cuda"))
        thread.join()
    assert not faults and counts(graphed) == (1, 1, 1), reasons(graphed)


@pytest.mark.parametrize("cause", ["measures time", "has not recorded", "outside the capture", "synchronize"])
def test_what_a_replay_cannot_do_with_streams_and_events_runs_eagerly(cause):
    timer, earlier, side = torch.cuda.Event(enable_timing=True), torch.cuda.Event(), torch.cuda.Stream()
    action = {
        "measures time": lambda: timer.record(),
        "has not recorded": lambda: earlier.wait(),
        "outside the capture": lambda: torch.cuda.current_stream().wait_stream(side),
        "synchronize": lambda: side.synchronize(),
    }[cause]
    earlier.record()
    call(graphed := rt.graphed(lambda x: (action(), x + 1)[1]), torch.ones(4, device="cuda"), times=4)
    timer.synchronize()
    assert not graphed.stats().replays and cause in reasons(graphed)


@pytest.mark.parametrize("order", [sorted, lambda lengths: [*lengths[::2], *lengths[::-2]]])
def test_many_lengths_hold_little_more_than_the_longest_needs(order):
    model, lengths = widening(), order(range(2048, 12288, 256))
    call(rt.graphed(model), torch.empty(1, 1024, device="cuda"))
    graphed, start = rt.graphed(model), reserved()
    for _ in range(2):
        for rows in lengths:
            call(graphed, torch.empty(rows, 1024, device="cuda"), times=2)
        assert reserved() - start < 4 * max(lengths) * 1024 * 4 * 10
    captures = graphed.stats().captures
    for rows in lengths:
        call(graphed, torch.empty(rows, 1024, device="cuda"), times=2)
    assert graphed.stats().captures == captures and graphed.stats().graphs == len(lengths)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("is_moved", [False, True])
def test_a_model_that_is_dropped_or_moved_gives_its_memory_back_at_once(is_moved):
    call(rt.graphed(widening(8)), torch.empty(1, 8, device="cuda"))
    start, model = reserved(), widening()
    graphed, weight = rt.graphed(model), weakref.ref(model[0].weight.untyped_storage())
    call(graphed, torch.empty(4096, 1024, device="cuda"))
    assert reserved() - start > 160 * MIB
    if is_moved:
        model.cpu()
    else:
        del model, graphed
    assert weight() is None and reserved() - start < 4 * MIB


@pytest.fixture
def limit():
    """Lets PyTorch take so many bytes more."""
    total = torch.cuda.mem_get_info()[1]
    gc.collect()
    yield lambda nbytes: torch.cuda.set_per_process_memory_fraction((reserved() + nbytes) / total)
    torch.cuda.set_per_process_memory_fraction(1.0)


def scratch_of(x, mebibytes):
    return x + torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda").zero_()[:1]


def test_all_functions_together_keep_to_a_share_of_the_device(limit):
    x, functions = torch.ones(1, device="cuda"), [rt.graphed(scratch_of) for _ in range(6)]
    limit(1600 * MIB)
    for graphed in functions:
        call(graphed, x, 150)
    assert 150 * MIB <= sum(each.stats().nbytes for each in functions) <= (reserved() + 1600 * MIB) / 4
    assert "max_bytes" in reasons(functions[-1])


def test_graphs_give_way_to_a_call_that_needs_their_memory(limit):
    x, graphed = torch.ones(1, device="cuda"), rt.graphed(scratch_of)
    call(graphed, x, 200)
    limit(700 * MIB)
    call(graphed, x, 800)
    assert graphed.stats().graphs == 0


def test_graphs_go_when_the_program_runs_out_of_memory(limit):
    x, graphed = torch.ones(1, device="cuda"), rt.graphed(scratch_of)
    call(graphed, x, 200)
    limit(700 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        scratch_of(x, 800)
    assert graphed.stats().graphs == 0
    scratch_of(x, 800)


@pytest.mark.parametrize("options", [{"fused": True}, {"capturable": True}, {}])
def test_a_training_step_replays_and_lends_its_gradients(options):
    model = nn.Sequential(widening(16), nn.Dropout(0.1))
    optimizer = torch.optim.AdamW(model.parameters(), **options)

    @rt.graphed
    def step(x):
        optimizer.zero_grad()
        (loss := torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum()).backward()
        optimizer.step()
        return loss

    x, weight = torch.ones(4, 16, device="cuda"), model[0][0].weight
    with torch.enable_grad():
        losses = [step(x) for _ in range(5)]
        address, kept = weight.grad.data_ptr(), weight.grad[1:]
        losses.append(step(x))
    assert counts(step)[:2] == (1, 4 if options else 3), reasons(step)
    assert len({address, kept.untyped_storage().data_ptr(), weight.grad.data_ptr()}) == 3


def test_a_module_with_attention_replays_its_backward_pass():
    layer = rt.graphed(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).cuda())
    with torch.enable_grad():
        for _ in range(6):
            layer.zero_grad()
            layer(torch.ones(2, 8, 32, device="cuda")).sum().backward()
    assert counts(layer) == (2, 7, 2), reasons(layer)
