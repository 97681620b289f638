import triton
import triton.language as tl


@triton.jit
def add_one(pointer, BLOCK: tl.constexpr):
    places = pointer + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(places, tl.load(places) + 1)


@triton.jit
def softmax(source, target, length, scale, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * length + columns
    row = tl.load(source + places, columns < length, -float("inf")) * scale
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(target + places, weights / tl.sum(weights, 0), columns < length)


@triton.jit
def tally(source, target, length, scale, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = tl.load(source + tl.program_id(0) * length + columns, columns < length, 0).to(tl.float16)
    tl.atomic_add(
        target + tl.program_id(0) * length + columns,
        tl.cumsum(tl.floor(row.to(tl.float32) * scale), 0),
        columns < length,
    )
