"""Random graphed functions, whose calls are compared with plain ones while their arguments and state change."""

import random
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

import infinirt_core as rt
from infinirt_core.conformance.fixtures import noise
from tests.graph.programs import Lent

WIDTH, MOST_ROWS = 8, 10
# Each row depends only on the same row of the other side, so that padding changes no real row.
ROW_KERNEL = """
extern "C" __global__ void blend(const unsigned char* from, long long from_stride, unsigned char* to,
                                 long long to_stride, int salt) {
    unsigned char& place = to[blockIdx.x * to_stride + threadIdx.x];
    place = place * 31 + from[blockIdx.x * from_stride + threadIdx.x] * 7 + salt;
}"""


@dataclass
class Record:
    tensors: list
    salt: int


class Slotted:
    __slots__ = ("salt", "tensors")

    def __init__(self, tensors, salt):
        self.tensors, self.salt = tensors, salt


PACKINGS = (
    (lambda tensors, salt: (tuple(tensors), salt), lambda batch: batch),
    (lambda tensors, salt: {"in": [dict(enumerate(tensors))], "salt": salt}, lambda batch: (batch["in"][0].values(), batch["salt"])),
    *((kind, lambda batch: (batch.tensors, batch.salt)) for kind in (Record, Slotted)),
    (lambda tensors, salt: SimpleNamespace(tensors=tensors, salt=salt), lambda batch: (batch.tensors, batch.salt)),
)  # fmt: skip


class Engine:
    """`plan` lists each operation of a step, with the numbers of its two tensors."""

    def __init__(self, device, blend, plan, unpack):
        self.device, self.blend, self.plan, self.unpack = device, blend, plan, unpack
        self.layers = [SimpleNamespace(weight=device.asarray(noise(WIDTH)), salt=1)]

    def step(self, stream, batch):
        given, salt = self.unpack(batch)
        tensors = list(given)
        for kind, source, target in self.plan:
            src, dst = tensors[source % len(tensors)], tensors[target % len(tensors)]
            if kind == "new":
                tensors.append(self.device.empty(src.shape, "uint8"))
                stream.copy(tensors[-1], src)
            elif kind == "weight":
                self.launch(stream, self.layers[0].weight, 0, dst, self.layers[0].salt)
            elif kind == "eager":
                self.launch_eagerly(stream, src, src.strides[0], dst, salt)
            elif kind == "count":
                self.count()
            else:
                self.launch(stream, src, src.strides[0], dst, salt)
        return {"last": tensors[-1], "salt": salt}

    def launch(self, stream, src, src_stride, dst, salt):
        stream.launch(
            self.blend, len(dst), WIDTH, rt.strided(src), src_stride, rt.strided(dst), dst.strides[0], salt
        )

    launch_eagerly = rt.eager(launch)

    def count(self):
        pass


class CountingEngine(Engine):
    def count(self):
        self.layers[0].salt = (self.layers[0].salt + 1) % 3


def history(bench, blend, seed, is_graphed):
    """All that some calls return and write."""
    rng, device = random.Random(seed), bench.device
    kinds = rng.choices(("blend", "new", "weight", "eager", "count"), (4, 2, 2, 1, 0.5), k=rng.randint(1, 8))
    pack, unpack = rng.choice(PACKINGS)
    plan = [(kind, rng.randrange(9), rng.randrange(9)) for kind in kinds]
    engine = (CountingEngine if "count" in kinds else Engine)(device, blend, plan, unpack)
    options = {"buckets": rng.choice(((), (4, 8))), "max_graphs": rng.choice((2, 256))}
    if options["buckets"] and rng.randrange(2):
        options |= {"dims": {"batch": ("B", WIDTH)}, "pad": rng.choice((0, "edge"))}
    step = rt.graphed(engine.step, **options) if is_graphed else engine.step
    store = device.asarray(noise(3 * MOST_ROWS * 2 * WIDTH, seed).reshape(3, MOST_ROWS, 2 * WIDTH))
    stores, pinned = (
        (store, rt.from_dlpack(Lent(store), bench.streams[0])),
        bench.pinned[: MOST_ROWS * WIDTH].view("uint8", (-1, WIDTH)),
    )
    bench.host[:] = 3
    results, rows, count = [], 3, rng.randint(1, 3)

    def make_batch(chance):
        tensors = []
        for place in range(count):
            kind = chance.choices(("dense", "strided", "alias", "pinned"), (8, 2, 0.5, 0.5))[0]
            whole = chance.choice(stores)[0 if kind == "alias" else place]
            dense = whole.reshape(-1, WIDTH)
            tensors.append(
                (whole[:, :WIDTH] if kind == "strided" else pinned if kind == "pinned" else dense)[:rows]
            )
        # Rows that overlap out of step would race within one launch.
        return pack(
            [each for each in tensors if each.is_contiguous or count == 1] or [store[0, :rows, :WIDTH]],
            chance.randrange(2),
        )

    for number in range(rng.randint(2, 8)):
        change = rng.choice(("rows", "salt", "weight", "layers", *[""] * 4))
        rows = rng.randint(1, MOST_ROWS) if change == "rows" else rows
        if change == "salt":
            engine.layers[0].salt = rng.randrange(3)
        elif change == "weight":
            engine.layers[0].weight = device.asarray(noise(WIDTH, number))
        elif change == "layers":
            engine.layers = [SimpleNamespace(weight=device.asarray(noise(WIDTH, number)), salt=2)]
        batch = make_batch(random.Random(rng.randrange(2)))
        if not rng.randrange(4) and is_graphed:
            with suppress(rt.StateError):  # Whether it succeeds or not, it must change nothing.
                step.prepare(bench.streams[0], batch)
        result = bench.threads.submit(step, stream := rng.choice(bench.streams), batch).result()
        stream.synchronize()
        results.append((result["last"].numpy().tolist(), result["salt"], engine.layers[0].salt))
    return (results, store.numpy().tobytes(), np.asarray(bench.host).tobytes()), is_graphed and step.stats()


def check(bench, rng, seen):
    if not hasattr(bench, "blend"):
        bench.blend = bench.device.compile(ROW_KERNEL).kernel(
            "blend", rt.In, "int64", rt.InOut, "int64", "int32"
        )
    seed = rng.randrange(1 << 30)
    (expected, _), (found, stats) = (
        history(bench, bench.blend, seed, is_graphed) for is_graphed in (False, True)
    )
    assert found == expected, "a graphed call differs"
    seen.update(captures=stats.captures, hits=stats.replays - stats.captures, plain_calls=stats.eager)
