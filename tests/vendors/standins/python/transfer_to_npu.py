"""What importing `torch_npu.contrib.transfer_to_npu` does to PyTorch, as far as infinirt can see it.

`torch.cuda` gets the members of `torch.npu`, and an NPU tensor `is_cuda`. Functions that take a device are
wrapped in Python, and the wrapper renames devices in a function that is hidden from Dynamo.
"""

from functools import wraps

import torch
import torch_npu

_FACTORIES = (
    "arange as_tensor empty empty_like empty_strided full ones ones_like rand randn tensor zeros zeros_like"
)
_WRAPPED = {
    torch: _FACTORIES,
    torch.Tensor: "new_empty new_full new_ones new_tensor new_zeros pin_memory to",
    torch.nn.Module: "to",
    torch.cuda: "current_stream default_stream synchronize",
    torch.autocast: "__init__",
}


@torch._dynamo.disable
def _renamed(value):
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    return value.replace("cuda", "npu") if isinstance(value, str) else value


def _renaming(function):
    @wraps(function)
    def renaming(*args, **kwargs):
        return function(*map(_renamed, args), **{name: _renamed(each) for name, each in kwargs.items()})

    return renaming


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, _renamed(device))


vars(torch.cuda).update({name: each for name, each in vars(torch_npu.npu).items() if name[0] != "_"})
for _owner, _names in _WRAPPED.items():
    for _name in _names.split():
        setattr(_owner, _name, _renaming(getattr(_owner, _name)))
torch.cuda.CUDAGraph, torch.Generator = torch_npu.NPUGraph, _Generator
torch.Tensor.is_cuda, torch.Tensor.cuda = torch.Tensor.is_npu, torch.Tensor.npu
for _module in (torch.utils._triton, torch._dynamo.utils):
    _module.has_triton = lambda: False
