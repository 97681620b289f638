"""A cache of graphs behind an ordinary function."""

from __future__ import annotations

import inspect
import sys
from abc import ABCMeta
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial, update_wrapper
from operator import attrgetter
from types import CodeType
from typing import TYPE_CHECKING, Any, overload
from weakref import WeakSet

from infinirt_core._engine.checks import as_int, as_size, wrong_type
from infinirt_core._graph.record.pool import GraphPool
from infinirt_core._graphed.arrays import LibraryArrays
from infinirt_core._graphed.attempt import Options
from infinirt_core._graphed.buckets.dims import Path, read_path
from infinirt_core._graphed.buckets.fit import BucketOptions
from infinirt_core._graphed.budget import MemoryBudget
from infinirt_core._graphed.cache import GraphCache
from infinirt_core._graphed.engine import Engine
from infinirt_core._graphed.method import Bindable, call_natively
from infinirt_core._graphed.preparation import prepare
from infinirt_core._interop.libraries import graphed_type_for, loaded_libraries
from infinirt_core.plugin.errors import ArgumentError, StateError

if TYPE_CHECKING:
    from infinirt_core._api.graph import Graph
    from infinirt_core._debug.nans import NanReport
    from infinirt_core._graph.drawing import Drawing
    from infinirt_core._graph.profile import Profile


@dataclass(frozen=True)
class GraphedStats:
    """Counts of a graphed function's calls, and what its cache holds now.

    `captures`, `replays` and `eager` count the graphs made, the calls replayed, and the calls that ran
    eagerly, warm-ups among them. `reasons` counts the `eager` calls by their cause, which names the line
    where it can. `capture_seconds` is the host's time in captures and in `prepare`. The cache has `graphs`,
    which hold `nbytes` of memory. It keeps at most `limit`, and `evictions` counts those that it dropped to
    make room. All but `eager`, `reasons` and `limit` include the function's backward passes and graphed
    submodules.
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

    def __add__(self, other: GraphedStats) -> GraphedStats:
        """Return the counts of two functions together. A pool that they share counts twice in `nbytes`."""
        sums = {name: value + vars(other)[name] for name, value in vars(self).items() if name != "reasons"}
        return GraphedStats(**sums, reasons=dict(Counter(self.reasons) + Counter(other.reasons)))


class Graphed(Bindable, metaclass=ABCMeta):
    """A `function` whose calls replay graphs: one for each shape of its tensors and state that it reads.

    The function queues its work on the stream among its arguments, or else on the device's default stream.
    Tensor arguments are copied to static inputs, and back if it writes them. Tensors in `self`, its closure,
    its globals and the arguments named in `static` are used in place. Results are new tensors, unless
    `reuse_outputs` lets a later call overwrite them. Arguments named in `params` reach it as `Param`s. Guards
    check the Python state that it reads, except under the paths in `frozen`, which must not change.

    A call that no replay could equal runs eagerly, and if that lasts, `EagerWarning` says why. With `strict`,
    such a call raises `StateError` after the warm-up.

    The first graph is captured at once. Each later one waits until the plain calls that it would have served
    have taken about as long as a capture, unless the function is strict.

    `dims` names the axes of arguments, or of paths into them, as in `{"ids": ("B", "T"), "batch.starts":
    ("B+1",)}`, with None for a fixed axis. `buckets` maps each name to the lengths that it is rounded up to.
    With no `dims`, it lists those of the tensors' first axis. What is added holds `pad`: a number, `"edge"`
    to repeat the last real value, or a mapping from paths to those. Results are cut back to the real lengths,
    except those at the positions in `whole`. Lengths that disagree raise `ArgumentError`. A call runs eagerly
    if it is above the largest bucket, or if its results cannot be cut.

    It keeps up to `max_graphs` graphs and `max_bytes` of their memory, which it shares with other users of
    `pool`. With no `max_bytes`, all functions' graphs together take at most a quarter of the device. A graph
    is let go when the state that it uses is. A deep copy or a pickle has the same options, an empty cache and
    a pool of its own.

    A PyTorch module or function takes no stream: it is ordered with PyTorch's current one, and takes and
    returns PyTorch's tensors. Its first call is a plain one, and the next with the same key is captured.
    It may make a whole training step, and a result that has a history gets a replayed backward pass.
    """

    __wrapped__: Callable[..., Any]
    _engine: Engine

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
        strict: bool = False,
    ) -> None:
        if not callable(function):
            wrong_type(function, "what is graphed", "callable")
        # A model's attributes are its state, and a copy of them would go stale.
        update_wrapper(self, function, updated=("__dict__",) if inspect.isroutine(function) else ())
        forwards = ((each, each.forward_of(function)) for each in loaded_libraries())
        library, forward = next(((each, own) for each, own in forwards if own is not None), (None, function))
        signature = _signature_of(forward)
        static, params, frozen = _names(static), _names(params), _names(frozen)
        if unknown := sorted((static | params) - set(signature.parameters)):
            raise ArgumentError(f"the function has no arguments {unknown}")
        read = BucketOptions(buckets, dims, pad, signature, static | params)
        padding = read if read.sizes else None
        if pool is not None and not isinstance(pool, GraphPool):
            wrong_type(pool, "pool", "a GraphPool")
        cache = GraphCache(as_int(max_graphs, "max_graphs", 1, 1 << 62))
        budget = MemoryBudget(cache, None if max_bytes is None else as_size(max_bytes, "max_bytes"))
        paths: dict[str, list[Path]] = {}
        for first, *rest in map(read_path, frozen):
            paths.setdefault(first, []).append(tuple(rest))
        options = Options(frozenset(whole), paths, reuse_outputs, bool(strict))
        options.is_part = getattr(type(self), "is_part", False)
        self._backward_passes: WeakSet[Graphed] = WeakSet()
        options.graph_part = partial(_graph_part, self._backward_passes)
        self._engine = Engine(options, pool, function, signature, static, params, padding, budget)
        if max_bytes is None:
            self._engine.graph_submodule = partial(_graph_submodule, pool or GraphPool())
        if library is not None and library.captures:
            self._engine.library_arrays = LibraryArrays(library)
        sizes = read.sizes if dims is not None else next(iter(read.sizes.values()), ())
        self._options: dict[str, Any] = {"dims": dims, "buckets": sizes, "pad": pad, "whole": options.whole}
        self._options.update(static=static, params=params, frozen=frozen, reuse_outputs=reuse_outputs)
        self._options.update(max_graphs=max_graphs, max_bytes=max_bytes, strict=strict)

    @property
    def __code__(self) -> CodeType:
        """The function's code, which tracers look for on a module's `forward`."""
        return self.__wrapped__.__code__

    def __set_name__(self, owner: type, name: str) -> None:
        self._engine.make_method()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._engine.call(args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _remake(deepcopy(self.__wrapped__, memo), self._options)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle by name, as a function is, if that name in its module leads to this object."""
        name: str = getattr(self, "__qualname__", "")
        try:
            is_named = attrgetter(name)(sys.modules[self.__module__]) is self
        except (AttributeError, KeyError):
            is_named = False
        return name if is_named else (_remake, (self.__wrapped__, self._options))

    def prepare(self, /, *args: Any, **kwargs: Any) -> None:
        """Capture every bucket, largest first, from the `args` and `kwargs` of one call of any lengths.

        That call is not made: its tensors and the function's state stay as they are. Buckets that have a
        graph are passed over, and a terminal shows the progress. It captures even after `freeze`.

        It raises `StateError` if calls of the function would run eagerly, `ArgumentError` if its results
        cannot be cut, and `ResourceLimitError` if the cache cannot hold every bucket.
        """
        with self._engine.lock:
            prepare(self._engine, self._engine.bind(args, kwargs))

    def freeze(self) -> None:
        """Forbid calls to capture. One that finds no graph then runs eagerly, and `stats` counts it."""
        self._engine.budget.is_frozen, self._engine.skips = True, 0
        for part in (*self._engine.submodules, *self._backward_passes):
            part.freeze()

    def stats(self) -> GraphedStats:
        """Return the counts of its calls so far, and of what its cache holds."""
        engine, cache, tally = self._engine, self._engine.cache, self._engine.tally
        with engine.lock:
            engine.count_skipped()
            parts = [each.stats() for each in (*engine.submodules, *self._backward_passes)]
            reasons = tally.reasons
            counts = tally.captures, engine.replays, sum(reasons.values()), cache.evictions
            own = GraphedStats(*counts, len(cache), cache.nbytes, cache.limit, reasons, tally.seconds)
        return replace(sum(parts, own), eager=own.eager, limit=own.limit, reasons=reasons) if parts else own

    def explain(self) -> str:
        """As `Graph.explain`, for the graph that was used last. With none, it raises `StateError`."""
        return self._latest().explain()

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
        with self._engine.lock:
            entry = self._engine.cache.latest()
        if entry is None:
            raise StateError(f"the function has no graph: {self.stats()}")
        graph: Graph = entry.graph
        return graph

    def clear(self) -> None:
        """Drop every graph, as is needed when something in `frozen` has changed."""
        with self._engine.lock:
            self._engine.clear()


call_natively(Graphed)


@overload
def graphed(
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
    strict: bool = False,
) -> Graphed: ...
@overload
def graphed(
    function: None = None,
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
    strict: bool = False,
) -> Callable[[Callable[..., Any]], Graphed]: ...
def graphed(
    function: Callable[..., Any] | None = None,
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
    strict: bool = False,
) -> Any:
    """Return `function` as a `Graphed`, whose calls replay graphs of it.

    `Graphed` describes `dims`, `buckets`, `pad`, `static`, `params`, `frozen`, `whole`, `reuse_outputs`,
    `pool`, `max_graphs`, `max_bytes` and `strict`.

    With no `function`, it returns a decorator. A PyTorch module gives a module of a subclass, which
    shares its attributes and has `Graphed`'s methods where it has none of those names.
    """
    options = {name: value for name, value in locals().items() if name != "function"}
    if function is None:
        return partial(graphed, **options)
    made = (graphed_type_for(function) or Graphed)(function, **options)
    wrappers = (library.wrap_graphed(made) for library in loaded_libraries())
    return next((each for each in wrappers if each is not None), made)


def _graph_submodule(pool: GraphPool, function: Callable[..., Any]) -> Graphed:
    made = Graphed(function, pool=pool)
    made._engine.options.is_submodule = True
    return made


def _graph_part(
    parts: WeakSet[Graphed], pool: GraphPool, function: Callable[..., Any], reuse_outputs: bool
) -> Graphed:
    parts.add(made := _graph_submodule(pool, function))
    made._engine.graph_submodule, made._engine.options.reuse_outputs = None, reuse_outputs
    return made


def _remake(function: Callable[..., Any], options: dict[str, Any]) -> Graphed:
    return Graphed(function, **options)


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # A function that is written in C may not tell.
        return inspect.signature(lambda *args, **kwargs: None)


def _names(given: Collection[str]) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)
