import triton
import triton.language as tl


@triton.jit
def add_one(pointer, BLOCK: tl.constexpr):
    places = pointer + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(places, tl.load(places) + 1)
