import triton
import triton.language as tl


@triton.jit
def scale(x, factor, out, count, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(out + places, tl.load(x + places, places < count) * factor, places < count)


@triton.jit
def gather(table, out, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(out + places, tl.load(tl.load(table).to(tl.pointer_type(tl.float32)) + places))
