"""Keeps the plain call's bits for composite operations that take another path under a dispatch mode.

A watch sees only their parts outside inference mode, so this replaces those with the plain call's parts.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from infinirt_core.libraries.torch import compat

_aten = torch.ops.aten
_SQUEEZE, _MM = _aten.squeeze.dim, _aten.mm.default
# Each solver that finds vectors too, by its id, with the composite that wants only its values.
_WRAPPERS = {
    id(compat.SVD): "linalg_svdvals",
    id(compat.EIGH): "linalg_eigvalsh",
    id(_aten.linalg_eig.default): "linalg_eigvals",
}
# Autograd's engine calls every derivative's operations, which are the same under any mode.
_ENGINE = compat.run_backward.__code__
SUSPECTS = {id(_SQUEEZE), *_WRAPPERS}


class PlainParts:
    """A mixin for a dispatch mode, which turns a `matmul` that was folded to one `mm` back into a `bmm`.

    `fold` has the steps seen so far: the calling instruction and the squeezed right operand, then the batch.
    """

    fold: tuple[Any, ...] = ()
    dispatch: Callable[[Any, Any, Any, Any], Any]

    def dispatch_plainly(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        caller = sys._getframe(2)
        site, fold, self.fold = (id(caller), caller.f_lasti), self.fold, ()
        first = args[0] if args and not types and isinstance(args[0], torch.Tensor) else None
        if first is None or (first.requires_grad and torch.is_grad_enabled()) or caller.f_code is _ENGINE:
            pass
        elif op is _SQUEEZE and first.shape[:1] == (1,) and first.ndim == 3 and not first.requires_grad:
            self.fold = site, first
        elif len(fold) == 2 and fold[0] == site and first.ndim == 3 and op is not _MM:
            self.fold = *fold, len(first)
        elif len(fold) == 3 and fold[0] == site and op is _MM and args[1].data_ptr() == fold[1].data_ptr():
            batch, rows = fold[2], len(first)
            if batch > 1:
                left, right = first.unflatten(0, (batch, rows // batch)), fold[1].expand(batch, -1, -1)
                return self.dispatch(_aten.bmm.default, types, (left, right), {}).flatten(0, 1)
        elif id(op) in _WRAPPERS and compat.is_inside_operation(_WRAPPERS[id(op)]):
            return self._values_only(op, first, args, kwargs)
        return self.dispatch(op, types, args, kwargs)

    def _values_only(self, op: Any, matrix: Any, args: Any, kwargs: Any) -> Any:
        if op is compat.SVD:
            return self.dispatch(op, (), (matrix, False, False), kwargs)
        if op is compat.EIGH:
            return self.dispatch(op, (), (matrix, *(args[1:2] or "L"), False), kwargs)
        values = self.dispatch(compat.EIGENVALUES, (), (matrix,), {})
        return values, values.new_empty(0)
