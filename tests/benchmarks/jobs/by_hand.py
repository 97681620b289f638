"""`torch.cuda.graph`, as PyTorch's manual uses it: a graph for each shape, with copies in and out."""

import torch
from torch.utils._pytree import tree_map_only


def by_hand(function):
    if isinstance(function, torch.nn.Module):
        function.forward = by_hand(function.forward)
        return function
    graphs = {}

    def replay(*args, **kwargs):
        values = [*args, *kwargs.values()]
        key = (*kwargs, *[each.shape if isinstance(each, torch.Tensor) else each for each in values])
        if (found := graphs.get(key)) is None:
            found = graphs[key] = capture(function, values, list(kwargs))
        graph, inputs, result = found
        for index, static in inputs:
            static.copy_(values[index])
        graph.replay()
        return copy_of(result)

    return replay


def copy_of(result):
    """The usual results avoid pytree, whose cost would flatter us."""
    if isinstance(result, torch.Tensor):
        return result.clone()
    if type(result) is tuple:
        return tuple(map(copy_of, result))
    return tree_map_only(torch.Tensor, torch.clone, result)


def capture(function, values, names):
    # A tensor on the host, such as a scheduler's timestep, gets a static copy on the device too.
    values = [each.to("cuda", copy=True) if isinstance(each, torch.Tensor) else each for each in values]
    count = len(values) - len(names)
    args, kwargs = values[:count], dict(zip(names, values[count:], strict=True))
    graph, stream, seed = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.get_rng_state()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function(*args, **kwargs)
    torch.cuda.current_stream().wait_stream(stream)
    torch.cuda.set_rng_state(seed)  # The warm-up's draws are none of the program's.
    with torch.cuda.graph(graph, stream=stream):
        result = function(*args, **kwargs)
    return (
        graph,
        [(index, each) for index, each in enumerate(values) if isinstance(each, torch.Tensor)],
        result,
    )
