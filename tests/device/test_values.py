"""Values that are not there yet do not pretend to be."""

import operator

import numpy as np
import pytest

import infinirt_core as rt


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "ge", "add", "mul", "floordiv", "pow", "and_", "lshift"])
def test_operators_on_a_param_raise_and_name_it(name):
    for operands in ((rt.Param("length"), 2), (2, rt.Param("length")), (np.int32(2), rt.Param("length"))):
        with pytest.raises(rt.ArgumentTypeError, match="length"):
            getattr(operator, name)(*operands)


@pytest.mark.parametrize("convert", [bool, int, float, range, abs, np.asarray])
def test_conversions_of_a_param_raise_and_name_it(convert):
    with pytest.raises(rt.ArgumentTypeError, match="length"):
        convert(rt.Param("length"))


def test_a_host_function_gets_a_params_value(stream):
    seen = []
    with stream.capture() as graph:
        stream.call(seen.append, rt.Param("n"))
    for n in range(3):
        graph.launch(stream, n=n)
    stream.synchronize()
    assert seen == [0, 1, 2]


def test_a_tensor_gives_its_true_value_or_raises(device, stream):
    x = device.asarray([0, 3])
    assert (bool(x[0]), bool(x[1:]), np.asarray(x).tolist()) == (False, True, [0, 3])
    with pytest.raises(rt.ArgumentError, match="no one number"):
        bool(x)
    for other in (0, x, np.zeros(2)):
        for compare in (operator.eq, operator.ne):
            with pytest.raises(rt.ArgumentTypeError, match=r"numpy\(\)"):
                compare(x, other)
    with pytest.raises(rt.CaptureError), stream.capture():
        bool(x[0])


def test_a_copy_between_other_shapes_of_one_rank_raises(device, stream):
    x = device.zeros((2, 3))
    for other in (device.zeros((3, 2)), np.zeros((3, 2), "float32")):
        for sides in ((x, other), (other, x)):
            with pytest.raises(rt.ArgumentError, match="shapes of a copy differ"):
                stream.copy(*sides)
    stream.copy(x, device.asarray(range(6), "float32"))
    assert x.numpy().tolist() == [[0, 1, 2], [3, 4, 5]]


def test_levels_compare_by_rank():
    assert sorted(set(rt.Level)) == ["unsupported", "emulated", "native"]
    assert rt.Level.NATIVE >= "emulated" > rt.Level.UNSUPPORTED


def test_a_tensor_of_one_element_is_a_number(device, stream):
    x = device.asarray([[2.5, 0]], "bfloat16")
    assert (x[0, 0].item(), float(x[:, :1]), int(x[0, 0]), complex(x[0, 0]), x[0, 1].item(stream)) == (2.5, 2.5, 2, 2.5, 0)  # fmt: skip
    assert type(device.full((), 2**40, "int64").item()) is int
    with pytest.raises(rt.ArgumentError, match="2 elements"):
        float(x)
