"""A cache of graphs behind an ordinary function."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any

from infinirt_core._engine.checks import as_int, as_size, wrong_type
from infinirt_core._graph.record.pool import GraphPool
from infinirt_core._graphed.buckets import Buckets
from infinirt_core._graphed.cache import GraphCache
from infinirt_core._graphed.call import Call
from infinirt_core._graphed.entry import Entry, Variant
from infinirt_core._graphed.guards import Guard
from infinirt_core._graphed.method import GraphedMethod
from infinirt_core._graphed.misses import Misses
from infinirt_core._graphed.pauses import ALIASED
from infinirt_core._graphed.routing import computes_with
from infinirt_core._graphed.trace import Options
from infinirt_core._interop.libraries import loaded_libraries
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError, StateError

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.call import Role

    from infinirt_core import cython_types as cython
    from infinirt_core._api.graph import Graph
    from infinirt_core._debug.nans import NanReport
    from infinirt_core._graph.drawing import Drawing
    from infinirt_core._graph.profile import Profile
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graphed.call import new_call


@dataclass(frozen=True)
class GraphedStats:
    """Counts of a graphed function's calls, and what its cache holds now.

    `captures`, `replays` and `eager` count graphs made, calls replayed and calls run plainly. `reasons`
    counts the `eager` calls by their cause, which names the line where it can. `capture_seconds` is the
    host's time in captures and in `prepare`. The cache has `graphs`, which hold `nbytes` of memory; it keeps
    at most `limit`, and `evictions` counts those that it dropped to make room.
    """

    captures: int
    replays: int
    eager: int
    evictions: int
    graphs: int
    nbytes: int
    limit: int
    reasons: dict[str, int] = field(default_factory=dict, hash=False)
    capture_seconds: float = 0.0


class Graphed:
    """Captures `function` once for each shape of its tensors and value of all else that it reads.

    It queues its work on the stream among its arguments, or else on the device's default stream. Tensors in
    its arguments are copied in, and back if it writes them. Those of `self`, its closure, its globals and the
    arguments named in `static` are used in place. Results are new tensors, unless `reuse_outputs` lets a
    later call overwrite them. Arguments named in `params` reach it as `Param`s. What cannot be followed
    raises `ArgumentTypeError`, unless its path is in `frozen`.

    `dims` names the axes of arguments, or of paths into them, as in `{"ids": ("B", "T"), "batch.starts":
    ("B+1",)}`, with None for a fixed axis. `buckets` maps each name to the lengths that it is rounded up to.
    With no `dims`, it lists those of the tensors' first axis. What is added holds `pad`: a number, `"edge"`
    to repeat the last real value, or a mapping from paths to those. Results are cut back to the real lengths,
    except those at the positions in `whole`; one that cannot be raises `ArgumentError`, as do lengths that
    disagree. A call above the largest bucket runs eagerly.

    It keeps up to `max_graphs` graphs and `max_bytes` of their memory, which it shares with other users of
    `pool`. A graph is let go when the state that it uses is.

    A PyTorch module or function takes no stream: it is ordered with PyTorch's current one, and takes and
    returns PyTorch's tensors. Its first call is a plain one, and the next with the same key is captured.
    """

    @cython.annotation_typing(False)
    def __init__(
        self,
        function: Callable[..., Any],
        *,
        dims: Mapping[str, Any] | None = None,
        buckets: Iterable[int] | Mapping[str, Iterable[int]] = (),
        pad: float | str | Mapping[str, Any] = 0,
        static: Collection[str] = (),
        params: Collection[str] = (),
        frozen: Collection[str] = (),
        whole: Collection[int] = (),
        reuse_outputs: bool = False,
        pool: GraphPool | None = None,
        max_graphs: int = 256,
        max_bytes: int | None = None,
    ) -> None:
        if not callable(function):
            wrong_type(function, "what is graphed", "callable")
        # A model's attributes are its state, and a copy of them would go stale.
        update_wrapper(self, function, updated=("__dict__",) if inspect.isroutine(function) else ())
        self._function, self._signature = (function,), _signature_of(function)
        self._reuse_outputs = reuse_outputs
        self._static, self._params = _names(static), _names(params)
        named = self._static | self._params
        if unknown := sorted(named - set(self._signature.parameters)):
            raise ArgumentError(f"the function has no arguments {unknown}")
        read = Buckets(buckets, dims, pad, self._signature, named)
        self._buckets = read if read.sizes else None
        if pool is not None and not isinstance(pool, GraphPool):
            wrong_type(pool, "pool", "a GraphPool")
        budget = None if max_bytes is None else as_size(max_bytes, "max_bytes")
        self._cache = GraphCache(as_int(max_graphs, "max_graphs", 1, 1 << 62), budget)
        self._variants, self._tally = self._cache.variants, self._cache.tally
        self._options = Options(
            function,
            frozenset(whole),
            self._static,
            _names(frozen),
            self._buckets,
            reuse_outputs,
            pool,
        )
        self._misses = Misses(self._options, self._cache)
        self._library_calls: Any = None
        self._is_undecided = not self._params
        declared = self._signature.parameters.values()
        self._names: tuple[Any, ...] = tuple(
            [each.name for each in declared if each.kind <= each.POSITIONAL_OR_KEYWORD]
        )
        self._roles: tuple[Any, ...] = tuple(map(self._role_of, self._names))
        self._arity = len(declared) if len(declared) == len(self._names) else -1
        self._lock = threading.RLock()
        self._acquire, self._release = self._lock.acquire, self._lock.release  # Half the cost of `with`.
        self._calls = self._replays = 0

    def __get__(self, instance: object, owner: object) -> Any:
        return self if instance is None else GraphedMethod(self, instance)

    def __set_name__(self, owner: type, name: str) -> None:
        if self._names:  # Whatever a method calls its instance, that is used in place.
            self._roles = (int(Role.STATIC), *self._roles[1:])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_undecided:
            self._decide(args, kwargs)
        if self._library_calls is not None:
            return self._call_library(args, kwargs)
        return self._call(self._bound(args, kwargs))

    def prepare(self, /, *args: Any, **kwargs: Any) -> None:
        """Capture every bucket, largest first, from the `args` and `kwargs` of one call of any lengths.

        That call is not made: its tensors and the function's state stay as they are. Buckets that have a
        graph are passed over, and a terminal shows the progress. It captures even after `freeze`.

        It raises `StateError` if calls of the function would run eagerly, `ArgumentError` if its results
        cannot be cut, and `ResourceLimitError` if the cache cannot hold every bucket.
        """
        call: Call
        if self._is_undecided:
            self._decide(args, kwargs)
        with self._lock:
            if self._library_calls is not None:
                call = self._as_given(args, kwargs)
                call.take_apart()
                self._library_calls.prepare(call)
            else:
                call = self._bound(args, kwargs)
                call.take_apart()
                call.choose_stream()
                call.make_key(self._buckets)
                self._calls += 1
                self._misses.prepare(call, self._variant_for, self._calls)

    def freeze(self) -> None:
        """Forbid calls to capture. One that finds no graph then runs eagerly, and `stats` counts it."""
        with self._lock:
            self._tally.is_frozen = True

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if not kwargs and len(args) == self._arity:
            return new_call(args, self._names, self._roles, ())
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        others = (*[f"argument {place}" for place in range(len(self._names), len(bound.args))], *bound.kwargs)
        roles = self._roles + tuple(map(self._role_of, others))
        return new_call(
            (*bound.args, *bound.kwargs.values()), self._names + others, roles, tuple(bound.kwargs)
        )

    def stats(self) -> GraphedStats:
        """Return the counts of its calls so far, and of what its cache holds."""
        with self._lock:
            cache, graphs, calls = self._cache, len(self._cache), self._library_calls or self._misses
            replays = self._replays if self._library_calls is None else self._library_calls.replays
            counts = self._tally.captures, replays, calls.pauses.plain_calls, cache.evictions
            held = graphs, cache.nbytes, cache.limit
            return GraphedStats(*counts, *held, dict(calls.pauses.reasons), self._tally.seconds)

    def explain(self) -> str:
        """As `Graph.explain`, for the graph that was used last. With none, it raises `StateError`."""
        return self._latest().explain()

    @cython.annotation_typing(False)
    def draw(self, optimized: bool = False) -> Drawing:
        """Return a drawing of the graph that was used last, as captured or `optimized`.

        With no graph, it raises `StateError`.
        """
        return self._latest().draw(optimized)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Make one call with `args` and `kwargs`, and return its replay's times, as `Graph.profile` does.

        It raises `StateError` if that call replayed no graph.
        """
        from infinirt_core._debug.stepping import profile_call

        return profile_call(partial(self, *args, **kwargs))

    def find_nan(self, /, *args: Any, **kwargs: Any) -> NanReport:
        """Make one call with `args` and `kwargs`, and return what `Graph.find_nan` finds in its replay.

        It raises `StateError` if that call replayed no graph.
        """
        from infinirt_core._debug.stepping import find_nan_in_call

        return find_nan_in_call(partial(self, *args, **kwargs))

    def _latest(self) -> Graph:
        with self._lock:
            entry = self._cache.latest()
        if entry is None:
            raise StateError(f"the function has no graph: {self.stats()}")
        graph: Graph = entry.graph
        return graph

    def clear(self) -> None:
        """Drop every graph, as is needed when something in `frozen` has changed."""
        with self._lock:
            self._cache.clear()
            if self._buckets is not None:
                self._buckets.forget()
            if self._library_calls is not None:
                self._library_calls.clear()

    def _decide(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Settle by the first call whether it is another library's function, whose plugin takes its calls."""
        with self._lock:
            for library in loaded_libraries() if self._is_undecided else ():
                if computes_with(library, self._options, self._as_given(args, kwargs)):
                    self._library_calls = library.graphed_calls(self._options, self._cache, self._lock)
            self._is_undecided = False

    def _as_given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """A call whose keyword arguments stay such, since hooks and decorators can tell."""
        names, roles = self._names[: len(args)], self._roles[: len(args)]
        if kwargs or len(args) > len(names):
            others = (*[f"argument {place}" for place in range(len(names), len(args))], *kwargs)
            names, roles = names + others, roles + tuple(map(self._role_of, others))
        call: Call = new_call((*args, *kwargs.values()), names, roles, tuple(kwargs))
        if self._library_calls is not None:
            call.leaves.stays_in_place = self._library_calls.stays_in_place
        return call

    def _call_library(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call: Call = self._as_given(args, kwargs)
        try:
            call.take_apart()
        except ArgumentTypeError as error:
            obstacle = str(error)
        else:
            return self._library_calls.call(call)
        return self._library_calls.call_plainly(call, obstacle)

    def _role_of(self, name: str) -> int:
        if name in self._params:
            return int(Role.PARAM)
        return int(Role.STATIC if name in self._static or name == "self" else Role.COPIED)

    def _call(self, call: Call) -> Any:
        call.take_apart()
        call.choose_stream()
        if call.stream._use().recorder is not None:
            return call.invoke(self._function[0], call.args)
        call.make_key(self._buckets)
        why: Any = call.obstacle
        if not why:
            self._acquire()
            try:
                is_single_use: cython.bint = False
                variant: Variant | None = self._find(call)
                entry: Entry | None = None if variant is None else variant.entry
                if entry is None:
                    entry, is_single_use, why = self._misses.entry_for(call, self._calls)
                if entry is not None and (is_single_use or not entry.is_aliased(call.tensors)):
                    views = entry.views.get(call.lengths) or self._misses.views_for(entry, call)
                    if type(views) is tuple:
                        self._replays += 1
                        return entry.replay(call, views, self._reuse_outputs or is_single_use)
                    why = views
                elif entry is not None:
                    why = ALIASED
            finally:
                self._release()
        return self._misses.call_plainly(call, why)

    def _variant_for(self, call: Call) -> Variant | None:
        return self._find(call)

    def _find(self, call: Call) -> Variant | None:
        """A graph that keeps a view's strides is filed under those. Any other serves all strides."""
        self._calls += 1
        variant: Variant | None = self._match(call.key, call)
        if call.strides is not None:
            entry: Entry | None = None if variant is None else variant.entry
            if entry is None or entry.keeps_strides:
                return self._match((call.key, call.strides), call)
        return variant

    def _match(self, key: object, call: Call) -> Variant | None:
        variant: Variant
        variants: list[Variant] | None = self._variants.get(key)
        if variants is None:
            return None
        for variant in variants:
            guard: Guard | None = variant.guard
            if guard is not None and guard.holds(self._function, call.leaves.roots):
                variant.last_use = self._calls
                return variant
        return None


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    for library in loaded_libraries():
        if library.is_model(function):
            return inspect.signature(library.forward_of(function))
    try:
        return inspect.signature(function)
    except ValueError:  # A function that is written in C may not tell.
        return inspect.signature(lambda *args, **kwargs: None)


def _names(given: Collection[str]) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)
