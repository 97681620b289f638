"""Serve several requests at once with asyncio. Each awaits its own stream."""

import asyncio

import numpy as np

import infinirt_core as rt
from examples.kernels import compile_axpy

device = rt.device(require="compile")
axpy = compile_axpy(device)


async def answer(factor: float) -> float:
    stream, result = device.stream(), np.zeros(1024, "float32")
    x, y = device.asarray(np.ones(1024, "float32")), device.zeros(1024)
    stream.launch(axpy, 4, 256, x, y, factor, 1024)
    stream.copy(result, y)
    await stream
    return float(result.sum())


async def main() -> None:
    answers = await asyncio.gather(*map(answer, (1.0, 2.0, 3.0)))
    assert answers == [1024, 2048, 3072]
    print(answers)


asyncio.run(main())
