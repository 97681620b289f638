"""`rt.eager`: a function that really runs at each replay of a graphed call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, NamedTuple

from infinirt_core._api.device import Device
from infinirt_core._api.stream import Stream
from infinirt_core._engine.checks import wrong_type
from infinirt_core._engine.host_call import name_of
from infinirt_core._engine.param import Param
from infinirt_core._graphed.arguments import templates
from infinirt_core._graphed.arguments.call import Call
from infinirt_core._graphed.arguments.pytree import leaves_of
from infinirt_core._graphed.arguments.templates import distinct, put_together, taken_apart
from infinirt_core._graphed.inputs import StaticInputs
from infinirt_core._graphed.lent import LentTemporaries
from infinirt_core._graphed.state.kinds import Kind, identity, is_own_module, kind_of
from infinirt_core._graphed.state.observe import Mode
from infinirt_core.plugin.arrays import Deferred, EagerCall, GraphDevice
from infinirt_core.plugin.errors import StateError, Uncapturable


class _Routing(threading.local):
    # What takes this thread's calls of marked functions, inside a graphed call.
    route: Callable[..., Any] | None = None


_routing = _Routing()


@contextmanager
def routed_to(route: Callable[..., Any] | None) -> Iterator[None]:
    outer, _routing.route = _routing.route, route
    try:
        yield
    finally:
        _routing.route = outer


class eager:
    """Marks `function` to run at each replay of a graphed call, as a graph break. Elsewhere it is unchanged.

    The function may print, wait, read values, and change state that the graphed function does not read. It
    may write or keep its tensors, and no later replay overwrites those. Among infinirt's or CuPy's calls it
    returns nothing. Among PyTorch's, the replay goes on if the result has the captured shapes and Python
    values, and otherwise a plain call finishes the job. Where that cannot be, the graphed call raises
    `StateError`.
    """

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            wrong_type(function, "what is marked as eager", "callable")
        update_wrapper(self, function, updated=())

    def _call_eagerly(self, /, *args: Any, **kwargs: Any) -> Any:
        if (route := _routing.route) is None:
            return self.__wrapped__(*args, **kwargs)
        with routed_to(None):
            return route(self, (args, kwargs))

    # An observation recognises this method by its name.
    __call__ = _call_eagerly

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return self.__wrapped__.__qualname__


class _Replay(NamedTuple):
    """A replay under way, with what copies its static inputs to the caller's tensors, and back."""

    call: Call
    copy_out: Callable[[], None]
    copy_in: Callable[[], None]


class EagerCalls:
    """The calls of eager functions in one graph. `guard` is that graph's, once it is sealed.

    An eager function may reach the graphed call's arguments by any path. So while it runs, their values are
    in the caller's tensors, and it is given those.
    """

    def __init__(self, call: Call, inputs: StaticInputs | None, arrays: Sequence[Any]) -> None:
        """`arrays` are the function's views of the inputs."""
        self.guard: Any = None
        self._family, self._inputs, self._argument_ids = call.family, inputs, list(map(id, arrays))
        self._stream = call.stream
        self._has_other_layout = [
            call.makes_dense or each is not None for each in call.fit.dimensions.paddings
        ]
        self._replay: _Replay | None = None
        self.lent = LentTemporaries()
        self._made = 0  # How many calls the latest replay has made.
        # For each call, a getter for each of the program's objects among its arguments.
        self.captured: list[list[Callable[[], Any]]] = []

    def begin(self, call: Call, copy_out: Callable[[], None], copy_in: Callable[[], None]) -> None:
        self._replay, self._made = _Replay(call, copy_out, copy_in), 0
        self.lent.begin_replay()

    def end(self) -> None:
        self._replay = None
        self.lent.end_replay()

    def watch(self, observation: Any, mode: int, device: GraphDevice, marked: eager, arguments: Any) -> Any:
        """Handle a call of an eager function in a warm-up or a capture."""
        function, label = marked.__wrapped__, name_of(marked.__wrapped__)
        references: list[Callable[[], Any]] = []
        self.captured.append(references)
        if mode == Mode.FIRST_CAPTURE:
            raise Uncapturable(f"{label} is marked as eager, and no plain call has shown its result")
        if mode == Mode.OFF or observation.obstacle:
            return function(*arguments[0], **arguments[1])
        leaves = leaves_of(arguments, observation.knows)
        arrays, objects = distinct(leaves.tensors), distinct(leaves.roots)
        for each in objects:
            getter = self._replays_stream if each is self._stream else observation.reference(each)
            references.append(getter or partial(identity, each))
        is_lasting = observation.knows(marked) or is_own_module(getattr(function, "__module__", None))
        obstacle = "" if is_lasting else "is made in the call"
        if written := observation.unsettled_write():
            obstacle = f"would not see the call's change to {written}"
        for each in objects:
            is_known = each is self._stream or observation.knows(each)
            is_fixed = type(each) is Device or kind_of(each) in (Kind.CLASS, Kind.MODULE)
            if issubclass(type(each), (Param, Deferred)) or not (is_known or is_fixed):
                obstacle = f"takes an argument of type {type(each).__name__} that no replay would make"
        template = templates.template_of(arguments, leaves, arrays + objects)
        call = partial(self._call, function, template, references)
        state = []
        if mode != Mode.PLAIN:
            try:
                state = [observation.reference(each) or self._in_callers_memory(each) for each in arrays]
                if self._family.library is None:
                    others = [each for each, give in zip(arrays, state, strict=True) if not give]
                    self.lent.add(others, observation.arrays)
            except Uncapturable as error:
                obstacle = str(error)
        if mode == Mode.PLAIN or obstacle:
            return self._call_as_it_is(device, function, arguments, arrays, observation.knows, obstacle)
        return put_together(device.call_eagerly(EagerCall(function, label, arrays, state, call, "")))

    def _replays_stream(self) -> Stream:
        """Return the stream of the replay under way, since one graph serves calls on any stream."""
        return self._stream if self._replay is None else self._replay.call.stream

    def _in_callers_memory(self, array: Any) -> Callable[[], Any] | None:
        """For a view of a static input, return a getter for the same view of each replay's argument."""
        if self._inputs is None:
            return None
        view = self._family.view(array, self._stream)
        if (place := self._inputs.place_of(view)) is None:
            return None
        if self._has_other_layout[place]:
            raise Uncapturable("takes an argument that is padded or made dense; give it a copy")
        offset = view._address - self._inputs.tensors[place]._address
        like = None if id(array) == self._argument_ids[place] else view
        return partial(self._argument_view, place, self._family.kind_of(array), offset, like)

    def _argument_view(self, place: int, kind: object, offset: int, like: Any) -> Any:
        call, family = self._replay.call, self._family  # type: ignore[union-attr]
        if like is None:
            return call.arrays[place]
        return family.publish(kind, family.alias(call.arrays[place], call.tensors[place], kind, offset, like))

    def _call(
        self, function: Any, template: templates.Template, references: list[Any], arrays: Sequence[Any]
    ) -> Any:
        objects = [each() for each in references]
        arguments = template.filled([*arrays, *objects])
        replay = self._replay
        tensors = [*arrays, *(replay.call.arrays if replay else ())]
        find_change = self._change_finder(arguments, partial(_is_among, objects), tensors)
        self._made += 1
        if replay:
            replay.copy_out()
        try:
            results = [function(*arguments[0], **arguments[1])]
        finally:
            if change := find_change():  # An argument's memory may be gone.
                raise StateError(f"{name_of(function)} is marked as eager, and has changed {change}")
            if replay:
                replay.copy_in()
        if replay and self.guard is not None and (failure := self.guard.difference(replay.call.leaves.roots)):
            raise StateError(
                f"{name_of(function)} is marked as eager, and has changed {failure.path}, which the graphed "
                "function reads; return the value instead"
            )
        return taken_apart(results)

    def _call_as_it_is(
        self, device: GraphDevice, function: Any, arguments: Any, arrays: list[Any], knows: Any, obstacle: str
    ) -> Any:
        """Make the call as a plain one would, with the very arguments, and return the very result."""
        results = []

        def call(given: Sequence[Any]) -> Any:
            find_change = self._change_finder(arguments, knows, arrays)
            results.append(function(*arguments[0], **arguments[1]))
            _, template = parts = taken_apart(results)
            if change := find_change():
                eager_call.obstacle = f"changes {change}"
            elif template is not None and template.is_unique:
                eager_call.obstacle = (
                    "returns an object that no copy can stand for; return a copy of its values"
                )
            return parts

        eager_call = EagerCall(function, name_of(function), arrays, [], call, obstacle)
        device.call_eagerly(eager_call)
        return results.pop()

    def _change_finder(self, arguments: Any, is_object: Any, tensors: Sequence[Any]) -> Callable[[], str]:
        """Return a function that names any change since now which the rest of the graph would miss."""

        def facts() -> dict[str, object]:
            leaves, library, settings = leaves_of(arguments, is_object), self._family.library, None
            with suppress(Uncapturable):
                settings = library and library.settings()
            return {
                "a container that the call has made": (leaves.key, list(map(id, leaves.tensors))),
                "the shape, the type or the memory of a tensor": self._family.forms_of(tensors),
                "a setting of its library": settings,
            }

        before = facts()
        return lambda: next((what for what, now in facts().items() if now != before[what]), "")

    @contextmanager
    def skipping(self, device: Any) -> Iterator[None]:
        """A block round the plain call that finishes a replay, which skips the eager calls already made."""
        pending = self.captured[: self._made][::-1]

        def route(marked: eager, arguments: Any) -> Any:
            if not pending:
                return marked(*arguments[0], **arguments[1])
            objects = [each() for each in pending.pop()]
            arrays = distinct(leaves_of(arguments, partial(_is_among, objects)).tensors)
            skipped = EagerCall(marked.__wrapped__, name_of(marked), arrays, [], identity, "")
            return put_together(device.call_eagerly(skipped))

        with routed_to(route):
            yield


def _is_among(objects: list[Any], value: object) -> bool:
    return any(each is value for each in objects)
