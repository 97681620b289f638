"""The path of every graphed call: bind its arguments, make its key, and replay the graph that it finds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING, Any

from infinirt_core._api.tensor import TensorView
from infinirt_core._engine.lock import Lock
from infinirt_core._graphed.arguments.call import Call
from infinirt_core._graphed.arguments.pytree import Leaves, end_trial, tensors_in
from infinirt_core._graphed.arrays import Arrays, LibraryArrays
from infinirt_core._graphed.inputs import layouts_for
from infinirt_core._graphed.replay import ANOTHER_PATH, CachedGraph, Entry, Transfer
from infinirt_core._graphed.state.guards import Guard
from infinirt_core._graphed.state.observe import Observation
from infinirt_core._interop.libraries import library_of, loaded_libraries
from infinirt_core.plugin.callbacks import call_back
from infinirt_core.plugin.errors import Uncapturable

if TYPE_CHECKING:
    from cython.cimports.cpython.pythread import PyThread_get_thread_ident
    from cython.cimports.infinirt_core._graphed.arguments.call import Role
    from cython.cimports.infinirt_core._graphed.state.guards import Verdict

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graphed.arguments.call import new_call
    from infinirt_core._graphed.state.observe import observation_here

ALIASED = "something that it writes overlaps an argument"
_UNFROZEN = "it has a collective, which is replayed only after `freeze`, so that all ranks agree"
_OTHER_STREAM = "it is given another stream than the one that it finds in its state; use only the given one"
_OWN_ARRAYS = cython.declare(Arrays, Arrays())
_interrupted = cython.declare(list, [])
_CALLS_UNTIL_ALONE = cython.declare(cython.int, 32)
_ANOTHER_PATH = cython.declare(object, ANOTHER_PATH)


class Lookup:
    """The compiled base of `Engine`, which adds what happens to the calls that find no graph.

    `Lookup.method(self)` skips Cython's search for an override, which takes 40 ns.
    """

    @cython.annotation_typing(False)
    def __init__(
        self,
        function: Callable[..., Any],
        signature: inspect.Signature,
        static: frozenset[str],
        params: frozenset[str],
        buckets: Any,
        budget: Any,
    ) -> None:
        self.function, self._signature, self._static, self._params = function, signature, static, params
        self.buckets, self.budget, self.plain, self.memory_owner = buckets, budget, function, object()
        self.cache, self._variants = budget.cache, budget.cache.variants
        self.uses: dict[type, int] = {}
        self.library_arrays: LibraryArrays | None = None
        self.prefers_own, self.calls, self.replays = False, 0, 0
        self.misses = self.skips = self.skipped = self.caller = self.calls_until_alone = 0
        self.makes_dense: bool | None = None
        declared = signature.parameters.values()
        self._names: tuple[Any, ...] = tuple(
            [each.name for each in declared if each.kind <= each.POSITIONAL_OR_KEYWORD]
        )
        self._roles: tuple[Any, ...] = tuple(map(self._role_of, self._names))
        plain = getattr(function, "__func__", function)
        self._is_indifferent = inspect.isfunction(plain) and not hasattr(plain, "__wrapped__")
        self.lock = Lock()

    def unlock(self) -> None:
        self.lock.release()

    def relock(self) -> None:
        self.lock.acquire()

    def make_method(self) -> None:
        """Use the first argument in place, since it is a method's instance whatever its name."""
        if self._names:
            self._roles = (int(Role.STATIC), *self._roles[1:])

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        observation: Observation | None = observation_here()
        if observation is not None:  # Another graphed function is calling this one.
            observation.include(self.function)
            return call_back(self.function, *args, **kwargs)
        if (thread := PyThread_get_thread_ident()) != self.caller:
            self.caller, self.calls_until_alone = thread, _CALLS_UNTIL_ALONE if self.caller else 0
        elif self.calls_until_alone:
            self.calls_until_alone -= 1
        if self.skips:
            self.skips, self.skipped = self.skips - 1, self.skipped + 1
            return self.plain(*args, **kwargs)
        if _interrupted and (thread, self.memory_owner) in _interrupted:
            return self.function(*args, **kwargs)
        started: cython.double = perf_counter() if self.misses else 0.0
        call: Call | None = None
        try:
            call = Lookup.bind(self, args, kwargs)
            if Lookup.admit(self, call):
                return Lookup.serve(self, call)
            reason = None
        except Uncapturable as obstacle:
            reason = obstacle.args[0]
        if reason is None:
            return self.function(*args, **kwargs)
        return self.call_plainly(call, args, kwargs, reason, started)  # type: ignore[attr-defined]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Name the arguments. Keyword arguments keep that form if a hook or a decorator could tell."""
        count: cython.Py_ssize_t = len(args)
        if (kwargs and self._is_indifferent) or (
            self._params and (kwargs or count != len(self._signature.parameters))
        ):
            bound = self._signature.bind(*args, **kwargs)
            if self._params:
                bound.apply_defaults()
            args, kwargs, count = bound.args, bound.kwargs, len(bound.args)
        if not kwargs and count == len(self._names):
            return new_call(args, self._names, self._roles, ())
        names, roles = self._names[:count], self._roles[:count]
        others = (*[f"argument {place}" for place in range(len(names), count)], *kwargs)
        roles += tuple([self._role_of(name) for name in others])
        return new_call((*args, *kwargs.values()), names + others, roles, tuple(kwargs))

    def _role_of(self, name: str) -> int:
        if name in self._params or name in self._static or name == "self":
            return int(Role.PARAM if name in self._params else Role.STATIC)
        return int(Role.PADDED if self.buckets is not None and name in self.buckets.named else Role.INPUT)

    def admit(self, call: Call) -> cython.bint:
        """Take a call apart and make its key. Return False if a capture or a trace must see its work."""
        tensor: TensorView
        call.take_apart(self.function, self.uses)
        family: Arrays = self._family_of(call)
        leaves: Leaves = call.leaves
        if leaves.on_trial is not None and family.library is None and self._is_our_capture(call):
            for value in leaves.on_trial:
                end_trial(self.uses, value, False)
            return self.admit(call)
        key: list[Any] = leaves.key
        call.family, call.makes_dense = family, self.makes_dense is True
        if not family.admit(call, key):
            return False
        if leaves.has_other_arrays:
            raise Uncapturable("an argument is a host array, or an array of a library that has no plugin")
        if call.keywords:
            key.append(call.keywords)
        key.append(call.context)
        count: cython.Py_ssize_t = len(key)
        for tensor in call.tensors:
            key.append(tensor.shape if tensor._shape is None else tensor._shape)
            if family.library is not None or not tensor.is_contiguous:
                key.append((tensor.strides, tensor._offset % family.alignment))
        call.key = tuple(key)
        if self.buckets is None:
            return True
        found: tuple[Any, ...] | None = cython.cast(dict, self.buckets.calls).get(call.key)
        if found is None:
            call._fit = fit = self.buckets.fit(call)
            # Unlike a tuple, text keeps its hash.
            found = (*key[:count], repr(layouts_for(call, fit.padded))), fit, repr(key[count:])
            self.buckets.remember(call.key, found)
        call.key, call._fit, call.plan_key = found
        return True

    def _is_our_capture(self, call: Call) -> bool:
        """Whether a call is captured on our streams, however its objects on trial turn out to be used."""
        held = [each for value in call.leaves.on_trial or () for each in tensors_in(value)]
        is_settled = bool(call.arrays or call.leaves.stream or self.prefers_own)
        return is_settled or all([type(each) is TensorView for each in held])

    def _family_of(self, call: Call) -> Arrays:
        """Choose who captures a call: we do if it has our stream or tensor, or else its arrays' library."""
        leaves: Leaves = call.leaves
        if leaves.stream is not None or leaves.has_own_tensors or call.values or self.prefers_own:
            return _OWN_ARRAYS
        for array in call.arrays:
            if self.library_arrays is None or not isinstance(array, self.library_arrays.library.base):
                library: Any = library_of(type(array))
                if array is not call.arrays[0] or not library.captures:
                    return _OWN_ARRAYS
                self.library_arrays = LibraryArrays(library)
        if self.library_arrays is not None:
            return self.library_arrays
        for library in loaded_libraries():
            if library.captures and library.settings() is None:
                return LibraryArrays(library)
        return _OWN_ARRAYS

    def matching(self, variants: dict[Any, Any], call: Call) -> list[Any]:
        """Return the variants whose guards hold for a call, up to the first that has no data guards."""
        if cython.cast(Arrays, call.family).library is None:
            return self._matching(variants, call)
        with call.family.library.rules.unhooked():
            return self._matching(variants, call)

    def _matching(self, variants: dict[Any, Any], call: Call) -> list[Any]:
        variant: CachedGraph
        guard: Guard | None
        found: list[Any] = []
        moved: list[Any] | None = None
        self.calls += 1
        for variant in variants.get(call.key, ()):
            guard = variant.guard
            if variant.condition is not None and variant.condition(call.arrays):
                continue
            verdict: Verdict = Verdict.FAILS if guard is None else guard.recheck(call.leaves.roots)
            if verdict == Verdict.MOVED:
                moved = [*(moved or ()), variant]
            elif verdict == Verdict.HOLDS:
                variant.last_use = self.calls
                found.append(variant)
                if type(variant.entry) is not Entry or not cython.cast(Entry, variant.entry).has_data_guards:
                    return found
        for variant in moved or ():
            if (guard := variant.guard) is not None and guard.match(call.leaves.roots):
                variant.last_use = self.calls
                found.append(variant)
        return found

    def serve(self, call: Call) -> Any:
        """Replay a graph or handle the miss. `Uncapturable` means that the call has done nothing."""
        variant: CachedGraph
        self.lock.acquire()
        try:
            if self.calls % 16 == 0:
                self.budget.give_way()
            for variant in Lookup.matching(self, self._variants, call):
                entry: Entry | None = variant.entry
                if entry is None:
                    continue
                if entry.device is not None and entry.captured.is_stale():
                    self.cache.remove(variant)
                elif entry.overrun and (margins := entry.margins_needed(call)):
                    self.widen_margins(margins)  # type: ignore[attr-defined]
                    self.retire(variant)  # type: ignore[attr-defined]
                elif call.plan_key not in entry.transfers and not self.can_cut(entry, call):  # type: ignore[attr-defined]
                    return self.learn_shapes(call)  # type: ignore[attr-defined]
                elif entry.has_collectives and not self.budget.is_frozen:
                    raise Uncapturable(_UNFROZEN)
                elif variant.entry is not None:
                    variant.replayer = PyThread_get_thread_ident()
                    try:
                        result = Lookup.replay(self, entry, call)
                    finally:
                        variant.replayer = 0
                    if result is not _ANOTHER_PATH:
                        return result
            return self.miss(call)  # type: ignore[attr-defined]
        finally:
            self.lock.release()

    def replay(self, entry: Entry, call: Call) -> Any:
        transfer: Transfer | None = entry.transfers.get(call.plan_key)
        if transfer is None:
            transfer = entry.transfer_for(
                call, entry.shapes.shapes_for(call.fit.lengths) if call.fit.is_short else None
            )
        if entry.is_aliased(call):
            raise Uncapturable(ALIASED)
        if entry.stream_id and entry.stream_id != id(call.stream):
            raise Uncapturable(_OTHER_STREAM)
        if entry.needs_python:
            return self.replay_in_python(entry, call, transfer)  # type: ignore[attr-defined]
        return Lookup.counted(self, entry.run(call, transfer))

    def counted(self, result: object) -> Any:
        if result is not _ANOTHER_PATH:
            self.replays, self.misses = self.replays + 1, 0
        return result


@contextmanager
def interrupting(memory_owner: object) -> Iterator[None]:
    """A block round a replay that runs the program's code, which must replay no graph in that memory."""
    _interrupted.append(mark := (PyThread_get_thread_ident(), memory_owner))
    try:
        yield
    finally:
        _interrupted.remove(mark)
