"""The special registers: their shapes, and their values."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from infinirt_core.backends.cpu.compiler import shapes
from infinirt_core.backends.cpu.compiler.flatten import FRAME, RESERVED_SHARED
from infinirt_core.backends.cpu.compiler.ir import LANES, Ir, Value
from infinirt_core.backends.cpu.compiler.layouts import ThreadLayout
from infinirt_core.backends.cpu.compiler.shapes import LaneShape

_LANE_VALUES: dict[str, Callable[[int], int]] = {
    "%laneid": lambda lane: lane,
    "%lanemask_eq": lambda lane: 1 << lane,
    "%lanemask_lt": lambda lane: (1 << lane) - 1,
    "%lanemask_le": lambda lane: (2 << lane) - 1,
    "%lanemask_gt": lambda lane: (1 << 32) - (2 << lane),
    "%lanemask_ge": lambda lane: (1 << 32) - (1 << lane),
}
# Each block is a cluster of its own.
_CONSTANTS = {
    "WARP_SZ": LANES,
    **dict.fromkeys(("%smid", "%gridid", "%cluster_ctarank", "%is_explicit_cluster"), 0),
    **dict.fromkeys(("%nsmid", "%cluster_nctarank"), 1),
    **{f"%cluster_ctaid.{axis}": 0 for axis in "xyz"},
    **{f"%cluster_nctaid.{axis}": 1 for axis in "xyz"},
    **{f"%envreg{number}": 0 for number in (0, *range(3, 32))},
    "%nwarpid": 1024 // LANES,
    "%reserved_smem_offset_begin": 0,
    "%reserved_smem_offset_0": 0,
    "%reserved_smem_offset_1": RESERVED_SHARED // 4,
    "%reserved_smem_offset_end": RESERVED_SHARED,
    "%reserved_smem_offset_cap": RESERVED_SHARED,
}
_CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


def needs_lanes(name: str) -> bool:
    return name in _LANE_VALUES or name == "%warpid"


def special_shapes(layout: ThreadLayout, frame_bytes: int) -> dict[str, LaneShape]:
    lanes, zero = range(LANES), shapes.constant(0)
    found = {
        name: shapes.from_values(list(map(value, lanes)), 64, 32) for name, value in _LANE_VALUES.items()
    }
    found |= {name: shapes.constant(value) for name, value in _CONSTANTS.items()}
    found[FRAME] = shapes.from_values([lane * frame_bytes for lane in lanes], 4, 64)
    found["%tid.x"] = shapes.from_values(lanes, 5, 32)
    if layout.name == "rows":
        found["%ntid.x"] = LaneShape(known=5)
    elif layout.name == "line":
        found |= {"%tid.y": zero, "%tid.z": zero}
    elif layout.name == "tile":
        found["%ntid.x"] = shapes.constant(layout.width)
        found["%tid.x"] = shapes.from_values([lane % layout.width for lane in lanes], 64, 32)
        found["%tid.y"] = shapes.from_values(
            [lane // layout.width for lane in lanes], (LANES // layout.width).bit_length() - 1, 32
        )
    else:
        found |= {
            "%tid.x": shapes.likely(lanes, LANES),
            **dict.fromkeys(("%tid.y", "%tid.z"), shapes.likely(shapes.ZEROS, LANES)),
        }
    return found


def fixed_specials(ir: Ir) -> dict[str, Callable[[], Value]]:
    """Lane 0's values of those that do not depend on the launch."""
    numbers = {**{name: value(0) for name, value in _LANE_VALUES.items()}, **_CONSTANTS}
    found: dict[str, Callable[[], Value]] = {
        name: giving(ir.constant("i32", each)) for name, each in numbers.items()
    }
    found |= dict.fromkeys(_CLOCKS, lambda: ir.call("infinirt_now", "i64", 1))
    return found | dict.fromkeys(
        ("%clock_hi", "%globaltimer_hi"), lambda: ir.call("infinirt_now", "i64", 1) >> 32
    )


def giving(value: Value) -> Callable[[], Value]:
    return lambda: value


def axes(name: str, values: Sequence[Value]) -> dict[str, Callable[[], Value]]:
    return {f"{name}.{axis}": giving(value) for axis, value in zip("xyz", values, strict=True)}
