"""Steps whose result is one byte, for the tests of graphed functions."""

import numpy as np


def filled(device, byte, shape=4):
    return device.asarray(np.full(shape, byte, "uint8"))


def copy_of(stream, x):
    stream.copy(out := stream.device.empty(x.shape, x.dtype), x)
    return out


def of_byte(stream, byte):
    stream.fill(out := stream.device.empty(1, "uint8"), byte)
    return out


def first(tensor):
    return int(tensor.numpy().ravel()[0])


def counts(step):
    return step.stats().captures, step.stats().eager
