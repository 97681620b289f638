"""A cache of graphs behind an ordinary function."""

from __future__ import annotations

import inspect
import threading
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import update_wrapper
from types import MethodType
from typing import TYPE_CHECKING, Any

from infinirt_core.device.checks import as_int, as_size, wrong_type
from infinirt_core.device.current import current_device
from infinirt_core.device.graph_param import Param
from infinirt_core.device.memory import Region
from infinirt_core.device.resource import Keep
from infinirt_core.device.stream import Stream
from infinirt_core.device.tensor import TensorView
from infinirt_core.graph.entry import Entry
from infinirt_core.graph.pool import GraphPool
from infinirt_core.plugin.errors import ArgumentError, ResourceLimitError

if TYPE_CHECKING:
    from cython.cimports.infinirt_core.graph.cache import Role

    from infinirt_core import cython_types as cython
else:
    import cython


@dataclass(frozen=True)
class GraphedStats:
    """Counts of calls, and what the cache holds now. `limit` is the most graphs that it will keep."""

    captures: int
    replays: int
    eager: int
    evictions: int
    graphs: int
    nbytes: int
    limit: int


class Graphed:
    """Captures `function` once for each shape of its tensors and value of its other arguments.

    It queues its work on the stream among its arguments, or else on the device's default stream. Tensor
    arguments are copied in, and back if it writes them, unless they are named in `static`. Results are new
    tensors, unless `reuse_outputs` lets a later call overwrite them. Arguments named in `params` reach it as
    `Param`s. Whatever else it reads is frozen at the capture.

    With `buckets`, the tensors' first length is rounded up to the next bucket, and the added rows hold
    `pad`. A mapping for `pad` names the arguments to pad, and each one's value. Results are cut back to the
    real rows, except those at the positions in `whole`. A batch above the largest bucket runs eagerly.
    """

    @cython.annotation_typing(False)
    def __init__(
        self,
        function: Callable[..., Any],
        *,
        buckets: Iterable[int] = (),
        pad: float | Mapping[str, float] = 0,
        static: Collection[str] = (),
        params: Collection[str] = (),
        whole: Collection[int] = (),
        reuse_outputs: bool = False,
        pool: GraphPool | None = None,
        max_graphs: int = 256,
        max_bytes: int | None = None,
    ) -> None:
        if not callable(function):
            wrong_type(function, "what is graphed", "callable")
        update_wrapper(self, function)
        self._function, self._signature = function, inspect.signature(function)
        self._buckets: tuple[Any, ...] = tuple(
            sorted({as_int(each, "a bucket", 1, 1 << 62) for each in buckets})
        )
        self._pad, self._whole, self._reuse_outputs = pad, frozenset(whole), reuse_outputs
        self._static, self._params = [
            [names] if isinstance(names, str) else list(names) for names in (static, params)
        ]
        named = {*self._static, *self._params, *(pad if isinstance(pad, Mapping) else ())}
        if unknown := sorted(named - set(self._signature.parameters)):
            raise ArgumentError(f"the function has no arguments {unknown}")
        self._pool = GraphPool() if pool is None else pool
        self._limit = as_int(max_graphs, "max_graphs", 1, 1 << 62)
        self._max_bytes = None if max_bytes is None else as_size(max_bytes, "max_bytes")
        declared = self._signature.parameters.values()
        self._names: tuple[Any, ...] = tuple(
            [each.name for each in declared if each.kind <= each.POSITIONAL_OR_KEYWORD]
        )
        self._roles: tuple[Any, ...] = tuple(map(self._role_of, self._names))
        self._arity = len(declared) if len(declared) == len(self._names) else -1
        self._entries: OrderedDict[Hashable, Entry] = OrderedDict()
        self._lock = threading.RLock()
        self._captures = self._replays = self._eager = self._evictions = 0

    def __get__(self, instance: object, owner: object) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) == self._arity:
            return self._call(args, self._names, self._roles, ())
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        names = (*self._names, *[""] * (len(bound.args) - len(self._names)), *bound.kwargs)
        return self._call(
            (*bound.args, *bound.kwargs.values()),
            names,
            tuple(map(self._role_of, names)),
            tuple(bound.kwargs),
        )

    def stats(self) -> GraphedStats:
        counts = self._captures, self._replays, self._eager, self._evictions
        return GraphedStats(*counts, len(self._entries), self._nbytes(), self._limit)

    def clear(self) -> None:
        """Drop every graph, as is needed when something that they froze has changed."""
        with self._lock:
            self._entries.clear()

    def _role_of(self, name: str) -> int:
        if name in self._params or name in self._static:
            return int(Role.PARAM if name in self._params else Role.STATIC)
        is_padded = self._buckets and (not isinstance(self._pad, Mapping) or name in self._pad)
        return int(Role.PADDED if is_padded else Role.COPIED)

    def _call(
        self, args: tuple[Any, ...], names: tuple[Any, ...], roles: tuple[Any, ...], keywords: tuple[Any, ...]
    ) -> Any:
        stream: Stream = _stream_among(args)
        if stream._use().recorder is not None:
            return self._invoke(args, keywords)
        key: list[Any] = [stream._queue.driver, keywords]
        tensors: list[Any] = []
        places: list[int] = []
        values: dict[str, Any] = {}
        rows: cython.Py_ssize_t = -1
        place: cython.Py_ssize_t
        for place in range(len(args)):
            value, role = args[place], cython.cast(cython.int, roles[place])
            if role == Role.PARAM:
                values[names[place]] = value
            elif value is stream:
                key.append(Stream)
            elif role == Role.STATIC or not _is_on_device(value := _own_form(value, stream)):
                key.append(_frozen(_own_form(value, stream)))
            else:
                tensor: TensorView = value
                tensors.append(tensor)
                places.append(place)
                key.append(tensor._dtype)
                if role == Role.COPIED or not tensor._at.rank:
                    key.append(tensor._signature(False) if tensor._at.rank else None)
                elif rows < 0 or rows == tensor._at.shape[0]:
                    rows = tensor._at.shape[0]
                    key.append(tensor._signature(True))
                else:
                    raise ArgumentError(
                        f"{names[place]} has {tensor.shape[0]} rows and another padded argument {rows}; "
                        "name the arguments to pad in `pad`"
                    )
        bucket = 0 if rows < 0 else _bucket_for(self._buckets, rows)
        key.append(bucket)
        with self._lock:
            entry: Entry | None = None
            if bucket is not None and _is_hashable(frozen := tuple(key)):
                if (entry := self._entries.get(frozen)) is None:
                    entry = self._capture(
                        frozen, stream, args, names, keywords, dict(zip(places, tensors, strict=True)), bucket
                    )
                else:
                    self._entries.move_to_end(frozen)
            if entry is not None and not entry.is_aliased(tensors):
                self._replays += 1
                return entry.replay(stream, tensors, rows, values, self._reuse_outputs)
            self._eager += 1
        return self._invoke(args, keywords)

    def _invoke(self, args: tuple[Any, ...], keywords: tuple[Any, ...]) -> Any:
        count = len(args) - len(keywords)
        return self._function(*args[:count], **dict(zip(keywords, args[count:], strict=True)))

    def _capture(
        self,
        key: Hashable,
        stream: Stream,
        args: Any,
        names: Any,
        keywords: Any,
        tensors: dict[int, Any],
        bucket: int,
    ) -> Entry:
        device = stream.device
        self._limit = min(self._limit, device.capabilities["graph"].limits.get("graphs", self._limit))
        while len(self._entries) >= self._limit:
            self._evict()
        given: list[Any] = [
            Param(name) if name in self._params else _own_form(value, stream)
            for name, value in zip(names, args, strict=True)
        ]
        paddings = []
        for place, tensor in tensors.items():
            is_padded = self._role_of(names[place]) == Role.PADDED and tensor.shape
            given[place] = device.empty(
                (bucket, *tensor.shape[1:]) if is_padded else tensor.shape, tensor.dtype
            )
            paddings.append(self._padding(names[place], given[place]) if is_padded else None)
        with stream.capture(pool=self._pool) as graph:
            result = self._invoke(tuple(given), keywords)
        while True:
            try:
                entry = Entry(
                    graph,
                    [given[place] for place in tensors],
                    paddings,
                    bucket,
                    result,
                    self._whole,
                    self._pool._turnstile_on(device),
                )
                break
            except ResourceLimitError:
                if not self._entries:
                    raise
                self._limit = len(self._entries)
                self._evict()
        self._captures += 1
        self._entries[key] = entry
        while self._max_bytes is not None and self._entries and self._nbytes() > self._max_bytes:
            self._evict()
        return entry

    def _padding(self, name: str, like: TensorView) -> TensorView:
        from infinirt_core.device.host_arrays import broadcast

        value = self._pad[name] if isinstance(self._pad, Mapping) else self._pad
        return like.device.asarray(broadcast(value, like.shape, like.dtype))

    def _evict(self) -> None:
        self._entries.popitem(last=False)
        self._evictions += 1

    def _nbytes(self) -> int:
        return sum(
            [
                block.size
                for block in {block for entry in list(self._entries.values()) for block in entry.blocks}
            ]
        )


@cython.cfunc
def _stream_among(args: tuple[Any, ...]) -> Stream:
    for value in args:
        if isinstance(value, Stream):
            return cython.cast(Stream, value)
    for value in args:
        if isinstance(value, Region):
            return cython.cast(Stream, value.device.default_stream)
    return cython.cast(Stream, current_device().default_stream)


@cython.cfunc
def _is_on_device(value: object) -> cython.bint:
    return type(value) is TensorView and not cython.cast(Region, value)._memory.host


@cython.cfunc
def _bucket_for(buckets: tuple[Any, ...], rows: Any) -> Any:
    place = bisect_left(buckets, rows)
    return buckets[place] if place < len(buckets) else None


@cython.cfunc
def _own_form(value: Any, stream: Stream) -> Any:
    """Another library's device array as a view, and anything else as it is."""
    if isinstance(value, Region) or isinstance(value, (int, float)) or not hasattr(value, "__dlpack__"):
        return value
    from infinirt_core.device.foreign_arrays import as_region

    region = as_region(value, stream._use())
    return value if region is None else region


@cython.cfunc
def _frozen(value: Any) -> Any:
    """What tells this argument from every other that could make the function act differently."""
    if isinstance(value, float):
        return float, value.hex()
    if isinstance(value, Region):
        memory = value._memory
        # Another library's array is imported anew at each call, and the entry keeps its address taken.
        return (
            memory if not isinstance(memory.resource, Keep) else None,
            value._layout(),
            value._dtype,
        )
    if isinstance(value, (tuple, list, dict)):
        items = value.items() if isinstance(value, dict) else value
        return type(value), tuple([_frozen(item) for item in items])
    if getattr(value, "shape", None) == () and isinstance(value, Hashable):  # NumPy's scalars.
        return type(value), repr(value)
    return type(value), value


@cython.cfunc
def _is_hashable(key: object) -> cython.bint:
    try:
        hash(key)
    except TypeError:
        return False
    return True
