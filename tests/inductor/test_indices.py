"""Index arithmetic, against NumPy's views."""

from itertools import product

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from infinirt_nvidia.inductor.indices import Index, flattened, unflattened

FACTORS = st.lists(st.sampled_from([1, 2, 3, 4, 8]), min_size=1, max_size=4)


def evaluated(index, variables):
    return eval(str(index).replace("U", "").replace("/", "//"), variables)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(FACTORS, st.data())
def test_an_index_follows_reshapes_and_transposes(shape, data):
    array, views = np.arange(np.prod(shape)).reshape(shape), []
    for _ in range(3):
        order = data.draw(st.permutations(range(array.ndim)))
        views.append((array.shape, order))
        array = array.transpose(order).reshape(data.draw(st.permutations(shape)))
    index, last = [Index.variable(f"axis{axis}", size) for axis, size in enumerate(array.shape)], array.shape
    for earlier, order in reversed(views):
        turned = unflattened(flattened(index, last), [earlier[axis] for axis in order])
        index, last = [turned[order.index(axis)] for axis in range(len(order))], earlier
    offset = flattened(index, shape)
    for place in product(*map(range, array.shape)):
        assert (
            evaluated(offset, {f"axis{axis}": each for axis, each in enumerate(place)})
            == array[place]
            <= offset.most
        )


def test_a_split_and_its_join_cancel():
    place = Index.variable("row", 12) * 40 + Index.variable("column", 40)
    assert flattened(unflattened(place, (5, 32, 3)), (5, 32, 3)) == place
