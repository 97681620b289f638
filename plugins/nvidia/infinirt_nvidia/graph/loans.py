"""Tells when another library's graph is gone, with its copies, executables and launches."""

from __future__ import annotations

import ctypes

from infinirt_nvidia import abi
from infinirt_nvidia.driver import Cuda

_libc = ctypes.CDLL(None)
_SEMAPHORE_BYTES = 32
# The loans that are not over, by the ids of their captures.
_loans: dict[int, _Loan] = {}


class _Loan:
    """A user object of the graph. The driver destroys it on a thread where Python must not run."""

    def __init__(self, cuda: Cuda, capture: int, graph: int) -> None:
        self._capture = capture
        # Never freed, since the driver may post it while Python goes down.
        self._semaphore = ctypes.c_void_p(_allocate(_SEMAPHORE_BYTES))
        _libc.sem_init(self._semaphore, 0, 0)
        post = ctypes.cast(_libc.sem_post, ctypes.c_void_p).value
        flags = abi.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        owned = cuda.get("cuUserObjectCreate", self._semaphore.value, post, 1, flags)
        cuda.call("cuGraphRetainUserObject", graph, owned, 1, abi.CU_GRAPH_USER_OBJECT_MOVE)

    def __call__(self) -> bool:
        if self._capture in _loans and _libc.sem_trywait(self._semaphore) == 0:
            del _loans[self._capture]
        return self._capture not in _loans


_allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", _libc))


def loan_for(cuda: Cuda, stream: int) -> _Loan:
    answers = (ctypes.c_uint64 * 3)()
    status = ctypes.addressof(answers)
    cuda.call("cuStreamGetCaptureInfo_v2", stream, status, status + 8, status + 16, None, None)
    _, capture, graph = answers
    if capture not in _loans:
        _loans[capture] = _Loan(cuda, capture, graph)
    return _loans[capture]
