import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import infinirt_core as rt


@pytest.mark.parametrize("dtype", rt.DataType)
def test_every_dtype_makes_the_round_trip(device, dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype.dtype)
    tensor = device.asarray(array)
    assert (tensor.dtype, tensor.shape, tensor.strides, tensor.nbytes) == (
        dtype,
        (2, 3),
        (3, 1),
        array.nbytes,
    )
    assert tensor.numpy().dtype == array.dtype
    assert np.array_equal(tensor.T.numpy(), array.T)


@pytest.mark.parametrize("spelling", ["float32", " Float32 ", "f4", np.float32, np.dtype("float32")])
def test_dtypes_are_taken_as_users_write_them(cpu, spelling):
    assert cpu.empty(1, spelling).dtype is rt.DataType.FLOAT32


@pytest.mark.parametrize(
    "array",
    [
        np.float32(3),
        np.zeros((0, 3)),
        np.arange(6, dtype=">i4"),
        np.arange(12).reshape(3, 4).T,
        np.arange(9)[::-2],
    ],
    ids=["no dimensions", "empty", "big-endian", "Fortran order", "reversed"],
)
def test_arrays_of_any_layout_are_uploaded(device, array):
    assert np.array_equal(device.asarray(array).numpy(), array)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data())
def test_indexing_matches_numpy(device, data):
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    key = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    array = np.arange(np.prod(shape), dtype="int16").reshape(shape)
    tensor, stream = device.asarray(array), device.stream()
    view = tensor[key]
    assert view.is_contiguous == np.asarray(array[key]).flags.c_contiguous
    assert np.array_equal(view.numpy(), array[key])
    replacement = np.array(~array[key])
    stream.copy(view, replacement)
    array[key] = replacement
    assert np.array_equal(tensor.numpy(), array)


def test_a_view_keeps_its_memory(device):
    view = device.asarray(np.arange(100))[90:]
    canary = device.zeros(100, "int64")
    assert view.numpy().tolist() == list(range(90, 100))
    assert not canary.numpy().any()


def test_buffer_slices_are_views(device, stream):
    buffer = device.alloc(16)
    stream.fill(buffer, 0)
    stream.fill(buffer[4:][:4], 255)
    assert buffer.view("int32", (2, 2)).numpy().tolist() == [[0, -1], [0, 0]]


def test_a_view_of_pinned_memory_outlives_a_close(device):
    pinned = device.alloc_host(64)
    array = np.asarray(pinned)
    array[:] = 5
    pinned.close()
    np.asarray(device.alloc_host(64))[:] = 6
    assert (array == 5).all()
