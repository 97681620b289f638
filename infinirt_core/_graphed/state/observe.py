"""Watches one call, instruction by instruction, through `sys.monitoring`, or before Python 3.12 a tracer."""

from __future__ import annotations

import gc
import sys
import threading
import types
import warnings
from importlib import _bootstrap
from inspect import CO_VARARGS
from typing import TYPE_CHECKING, Any
from weakref import ReferenceType

from infinirt_core._graphed.state.guards import Node
from infinirt_core._graphed.state.instructions import NEWEST_MINOR, Code, Instructions
from infinirt_core._interop.libraries import library_of, loaded_libraries
from infinirt_core.plugin.callbacks import call_back, call_extension, pass_on
from infinirt_core.plugin.errors import Uncapturable

if TYPE_CHECKING:
    from cython.cimports.cpython.pythread import PyThread_get_thread_ident
    from cython.cimports.infinirt_core._graph.collector import pause_collector, resume_collector
    from cython.cimports.infinirt_core._graphed.state.frames import (
        CALL_EVENT,
        OPCODE_EVENT,
        RETURN_EVENT,
        PyObject,
        call_tracer,
        code_in,
        current_tracer,
        current_tracer_argument,
        function_of,
        offset_in,
        running_frame,
        running_globals,
        set_tracer,
        slot_of,
    )
    from cython.cimports.infinirt_core._graphed.state.guards import Via
    from cython.cimports.infinirt_core._graphed.state.kinds import Kind, id_of
    from cython.cimports.infinirt_core._graphed.state.natives import Rule
    from cython.cimports.infinirt_core._graphed.state.observe import Mode as Mode
    from cython.cimports.infinirt_core._graphed.state.reads import Depth

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graphed.state.instructions import only_moves
    from infinirt_core._graphed.state.kinds import is_own_module, is_pythons

# A function that catches everything in a loop would otherwise never end.
_MOST_REFUSALS = 64
# Objects can raise anything when they are looked at, which the program must never see.
NOT_FOLLOWED = "a step could not be followed"
_CALL_BACK = cython.declare(object, call_back.__code__)
_PASS_ON = cython.declare(object, pass_on.__code__)
_CALL_EXTENSION = cython.declare(object, call_extension.__code__)
# By default a warning is shown only the first time, and native code comes to import a module only once.
_SHOW_WARNING = cython.declare(object, warnings._showwarnmsg.__code__)  # type: ignore[attr-defined]
_LOAD_MODULE = cython.declare(object, _bootstrap._find_and_load.__code__)  # type: ignore[attr-defined]
_monitoring = cython.declare(object, getattr(sys, "monitoring", None))
# The ids of `sys.monitoring` that are not set aside for debuggers, coverage, profilers and optimisers.
_FREE_TOOLS = 4, 3
# Each thread's observation, by the thread's id; those that are watching; and the code that they see.
_running = cython.declare(dict, {})
_watching = cython.declare(list, [])
_instrumented = cython.declare(dict, {})
_tool = cython.declare(cython.int, -1)
# The interpreter runs audit hooks, and so other threads, while a tool is set up or taken down.
_switching = threading.RLock()
_owes_collector = cython.declare(cython.bint, False)
# The collector's callbacks and the finalisers that it runs are no part of a call.
_collecting_thread = cython.declare(cython.ulong, 0)


class Observation(Instructions):
    def __init__(
        self, mode: Mode, roots: list[Any], inputs: set[int], frozen: dict[str, Any], host_is_device: bool
    ) -> None:
        self.mode, self.obstacle, self.keywords = mode, "", ()
        self.codes, self.pauses, self.functions = {}, [], {}  # type: ignore[var-annotated]
        self.unwatched = {each for library in loaded_libraries() for each in library.rules.unwatched}
        Instructions.__init__(self, roots, inputs, frozen, host_is_device)

    if not cython.compiled:
        on_obstacle: Any
        stops_at_libraries: bool
        has_met_library: bool
        on_extension: Any
        has_met_extension: bool
        stops_at_extensions: bool
        are_lenders_led: bool
        is_running: bool
        is_watching: bool
        refusals: int
        paused_in: Any
        stand_in: Any
        is_paused_for_one: bool
        outer_tracer: Any
        outer_argument: Any

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make the call. Unless it is a plain one, raise `Uncapturable` if it met an obstacle."""
        self.thread = thread = PyThread_get_thread_ident()
        self.is_running, _running[thread] = True, self
        is_started: cython.bint = False
        try:
            if self.stops_at_libraries and any([not hasattr(each, "_allocation") for each in self.arrays]):
                self.before_extension(Rule.LIBRARY)
            if self.obstacle or sys.version_info[1] > NEWEST_MINOR:
                self.refuse("this Python is newer than infinirt")
            elif self.mode != Mode.OFF:
                with _switching:
                    is_started = _start_watching(self)
                if not is_started:
                    self.refuse("other tools have all of sys.monitoring's ids")
            result = call_back(function, *args, **kwargs)
            if (
                self.is_watching
                and _monitoring is None
                and current_tracer() != cython.cast(cython.p_void, _trace)
            ):
                self.refuse("a debugger took the interpreter's trace function")
        finally:
            self.stop_watching()
            self.is_running, self.on_obstacle, self.on_native, self.on_attribute = False, None, None, None
            del _running[thread]
            self.find_change()
        if self.obstacle and self.mode > Mode.PLAIN:
            raise Uncapturable(self.obstacle)
        return result

    def refuse(self, reason: str) -> cython.int:
        if not self.obstacle:
            self.obstacle = f"{users_line()}: {reason}" if self.is_watching else reason
        if self.mode <= Mode.PLAIN:
            self.stop_watching()
            _let_collector_run()
            if self.is_running and self.on_obstacle is not None:
                self.on_obstacle()
        elif self.is_running and self.refusals < _MOST_REFUSALS:
            self.refusals += 1
            raise Uncapturable(self.obstacle)
        return 0

    def meet(self, node: Node) -> cython.int:
        if node.kind != Kind.FUNCTION:
            return self.before_extension(Rule.LIBRARY if library_of(node.cls).is_watched else Rule.LENDER)  # type: ignore[union-attr]
        self.functions.setdefault(id_of(node.value.__code__), []).append(node.value)
        return 0

    def before_write(self, node: Node, step: object) -> cython.int:
        if self.mode == Mode.FIRST_CAPTURE and not self.obstacle:
            self.refuse(f"it writes to {self.path_of(node.value) or step}")
        return 0

    def before_set_up(self, what: str, may_wait: cython.bint) -> cython.int:
        if self.mode >= Mode.CAPTURE or (self.mode == Mode.PLAIN and may_wait):
            return self.refuse(what)
        self.has_set_up = True
        _let_collector_run()  # A compilation may take minutes.
        return 0

    def before_extension(self, rule: Rule) -> cython.int:
        if self.stops_at_libraries and not self.obstacle:
            self.has_met_library = True
            self.refuse("it computes with another library")
        if rule == Rule.LIBRARY or (rule == Rule.LENDER and self.are_lenders_led) or not self.is_running:
            return 0
        self.has_met_extension = True
        if self.on_extension is not None:
            self.on_extension()
        elif self.stops_at_extensions:
            self.refuse("it calls an extension, whose streams are checked first")
        return 0

    def pause(self) -> cython.int:
        self.paused_in, self.is_paused_for_one = self.frame, True
        return 0

    def include(self, function: object) -> None:
        """Follow a graphed function that the call makes, whose own function no instruction has read."""
        if self.is_watching:
            self.anchor(function, "")

    def enter(self, code: Any, is_start: cython.bint) -> cython.bint:
        """A frame starts or resumes. Say whether the interpreter must be asked for its instructions."""
        frame: cython.p_void = running_frame()
        if code is _CALL_EXTENSION:
            self.before_extension(Rule.EXTENSION)
        if code is _CALL_BACK or (code is _PASS_ON and self.paused_in == self.stand_in):
            self.pauses.append(
                (
                    cython.cast(cython.size_t, frame),
                    cython.cast(cython.size_t, self.paused_in),
                    self.is_paused_for_one,
                )
            )
            self.paused_in = cython.NULL
            return True
        if self.paused_in != cython.NULL:
            if self.stand_in != cython.NULL and code.co_name == "_call_eagerly":
                self.stand_in = cython.NULL
            return False
        self.frame = frame
        record: Code = self.code_for(code)
        if not record.is_instrumented and not record.is_unwatched:
            module = cython.cast(dict, running_globals()).get("__name__")
            names = [code.co_name, *[each.__qualname__ for each in self.functions.get(id_of(code), ())[:1]]]
            record.is_unwatched = is_own_module(module) or any(
                [(module, each) in self.unwatched for each in names]
            )
        is_set_up: cython.bint = code is _SHOW_WARNING or code is _LOAD_MODULE
        if record.is_unwatched or is_set_up:
            self.has_set_up |= is_set_up
            self.stand_in = frame if code.co_name == "call" else cython.NULL
            self.paused_in, self.is_paused_for_one = frame, False
            return False
        found: cython.pointer[PyObject] = function_of(frame)
        node: Node | None = None if found == cython.NULL else self.node_of(cython.cast(object, found))
        if record.is_instrumented and node is not None and node.is_read_whole:
            return _monitoring is None
        functions = (
            [cython.cast(object, found)] if found != cython.NULL else self.functions.get(id_of(code), [])
        )
        is_known: cython.bint = record.is_made_here or any(
            [self.node_of(each) is not None for each in functions]
        )
        if not is_known and is_start and _is_interruption(frame, code):
            self.paused_in, self.is_paused_for_one = frame, False
            return False
        if not is_known and not functions:
            functions = _functions_with(self, code)
        try:
            for function in functions if is_start else ():
                self.start_function(function, record)
        except Exception as error:
            self.refuse(f"{NOT_FOLLOWED} ({error!r})")
        record.is_instrumented = self.is_watching and self.paused_in == cython.NULL
        return record.is_instrumented

    def start_function(self, function: Any, code: Code) -> cython.int:
        """Read what a function holds. One that native code has found by itself is known from now on."""
        node: Node | None = self.node_of(function)
        if node is None:
            if code.is_made_here or self.follow_generated():
                return 0
            node = self.anchor(function, "")
        if node.is_read_whole:
            return 0
        node.is_read_whole = True
        self.read(node, Via.CODE, None, None, "")
        self.anchor(function.__globals__, "")
        self.read_attribute(function, "__globals__")
        self.read(node, Via.DEFAULTS, None, None, "")
        self.consume(self.read(node, Via.KEYWORD_DEFAULTS, None, None, "").found, Depth.SHALLOW)
        if function.__closure__:
            self.read_attribute(function, "__closure__")
            for cell, name in zip(function.__closure__, code.code.co_freevars, strict=False):
                if (node := self.node_of(cell)) is not None:
                    node.step = name
        return 0

    def follow_generated(self) -> cython.bint:
        """If a library has generated the starting frame's code, read what the library read to choose it."""
        node: Node
        for library in loaded_libraries():
            if (reads := library.hidden_reads(sys._getframe())) is None:
                continue
            self.anchor(cython.cast(object, running_globals()), "")
            for how, owner, step in reads:
                if how == "attribute":
                    self.read_attribute(owner, step)
                elif how == "item":
                    self.read_item(owner, step)
                elif how == "set-up":
                    self.paused_in, self.is_paused_for_one = self.frame, False
                    self.before_set_up(owner, False) if owner else None
                elif how == "contents":
                    self.consume(owner, Depth.SHALLOW)
                for function in self.functions.get(id_of(owner), ()) if how == "function" else ():
                    self.start_function(function, self.code_for(owner))
                    for cell in function.__closure__ or ():
                        node = self.nodes[id_of(cell)]
                        self.read_variable(node, Via.CONTENT, None, node.step)
            return True
        return False

    def leave(self) -> cython.int:
        """A frame returns, yields or is left by an exception."""
        frame: cython.p_void = running_frame()
        if self.paused_in == frame:
            self.paused_in = self.stand_in = cython.NULL
        caller: cython.size_t = self.pauses[-1][0] if self.pauses else 0
        if caller == cython.cast(cython.size_t, frame):
            _, outer, self.is_paused_for_one = self.pauses.pop()
            self.paused_in = cython.cast(cython.p_void, cython.cast(cython.size_t, outer))
        return 0

    def before_instruction(self, code: object, offset: cython.int) -> cython.int:
        frame: cython.p_void = running_frame()
        if self.paused_in != cython.NULL:
            if self.paused_in != frame or not self.is_paused_for_one:
                return 0
            self.paused_in = cython.NULL
        if not self.pauses:
            return 0
        self.frame = frame
        try:
            return self.step(self.code_for(code), offset)
        except Uncapturable as obstacle:  # A library's `on_native` says why.
            return self.refuse(str(obstacle))
        except Exception as error:
            return self.refuse(f"{NOT_FOLLOWED} ({error!r})")

    def stop_watching(self) -> cython.int:
        if self.is_watching:
            with _switching:
                _stop_watching(self)
        return 0


class CollectorPaused:
    """A block for an observation, of whose many objects collections would take longer than the call."""

    def __enter__(self) -> None:
        global _owes_collector
        self._has_paused = pause_collector()
        _owes_collector |= self._has_paused

    def __exit__(self, *exc_info: object) -> None:
        if self._has_paused:
            _let_collector_run()


@cython.cfunc
def _let_collector_run() -> cython.int:
    global _owes_collector
    if _owes_collector:
        resume_collector()
    _owes_collector = False
    return 0


def observation_here() -> Observation | None:
    return cython.cast(Observation, _running.get(PyThread_get_thread_ident())) if _running else None


@cython.cfunc
def _start_watching(observation: Observation) -> cython.bint:
    global _tool, _collecting_thread
    if _monitoring is None:
        argument: cython.pointer[PyObject] = current_tracer_argument()
        observation.outer_tracer = current_tracer()
        observation.outer_argument = None if argument == cython.NULL else cython.cast(object, argument)
        # `sys.gettrace` gives the argument, which therefore stays the outer tracer's.
        set_tracer(cython.cast(cython.p_void, _trace), argument)
    elif not _watching:
        free = [each for each in _FREE_TOOLS if _monitoring.get_tool(each) is None]
        if not free:
            return False
        _monitoring.use_tool_id(_tool := free[0], "infinirt")
        events, wanted = _monitoring.events, 0
        for callback, names in (
            (_on_start, "PY_START"),
            (_on_resume, "PY_RESUME PY_THROW"),
            (_on_leave, "PY_RETURN PY_YIELD PY_UNWIND"),
        ):
            for name in names.split():
                _monitoring.register_callback(_tool, getattr(events, name), callback)
                wanted |= getattr(events, name)
        _monitoring.register_callback(_tool, events.INSTRUCTION, _on_instruction)
        _monitoring.set_events(_tool, wanted)
    if _collecting_thread == observation.thread:  # A finaliser makes this call.
        _collecting_thread = 0
    if not _watching:
        gc.callbacks.insert(0, _before_collection)
        gc.callbacks.append(_after_collection)
    _watching.append(observation)
    observation.is_watching = True
    return True


@cython.cfunc
def _stop_watching(observation: Observation) -> cython.int:
    observation.is_watching = False
    _watching.remove(observation)
    if _monitoring is None and current_tracer() == cython.cast(cython.p_void, _trace):
        outer: cython.pointer[PyObject] = cython.cast(cython.pointer[PyObject], observation.outer_argument)
        set_tracer(observation.outer_tracer, cython.NULL if observation.outer_argument is None else outer)
    if _watching:
        return 0
    gc.callbacks[:] = [each for each in gc.callbacks if each not in (_before_collection, _after_collection)]
    if _monitoring is not None:
        _monitoring.set_events(_tool, 0)
        while _instrumented:
            _monitoring.set_local_events(_tool, _instrumented.popitem()[1], 0)
        _monitoring.free_tool_id(_tool)
    return 0


@cython.cfunc
def _watcher_here() -> Observation | None:
    observation: Observation
    thread: cython.ulong = PyThread_get_thread_ident()
    if _collecting_thread == thread:
        return None
    for observation in _watching:
        if observation.thread == thread:
            return cython.cast(Observation, observation)
    return None


def _before_collection(phase: str, info: object) -> None:
    global _collecting_thread
    _collecting_thread = PyThread_get_thread_ident()


def _after_collection(phase: str, info: object) -> None:
    global _collecting_thread
    if phase == "stop":
        _collecting_thread = 0


@cython.cfunc
def _on_entry(code: object, is_start: cython.bint) -> cython.int:
    observation: Observation | None = _watcher_here()
    if observation is not None and observation.enter(code, is_start) and id_of(code) not in _instrumented:
        _instrumented[id_of(code)] = code
        _monitoring.set_local_events(_tool, code, _monitoring.events.INSTRUCTION)
    return 0


def _on_start(code: object, offset: object, /) -> None:
    _on_entry(code, True)


def _on_resume(code: object, offset: object, error: object = None, /) -> None:
    _on_entry(code, False)


def _on_leave(code: object, offset: object, value: object, /) -> None:
    observation: Observation | None = _watcher_here()
    if observation is not None:
        observation.leave()


def _on_instruction(code: object, offset: object, /) -> object:
    observation: Observation | None = _watcher_here()
    if observation is None:
        return None
    observation.before_instruction(code, cython.cast(cython.int, offset))
    is_needless = only_moves(observation.code_for(code), cython.cast(cython.int, offset))
    return _monitoring.DISABLE if is_needless else None


@cython.cfunc
@cython.exceptval(-1, check=False)
def _trace(
    argument: cython.pointer[PyObject], frame: Any, event: cython.int, value: cython.pointer[PyObject]
) -> cython.int:
    observation: Observation | None = _watcher_here()
    if observation is None:
        return 0
    if event == OPCODE_EVENT:
        return observation.before_instruction(code_in(frame), offset_in(frame))
    if event == CALL_EVENT:
        frame.f_trace_opcodes = observation.enter(code_in(frame), True)
    elif event == RETURN_EVENT:
        frame.f_trace_opcodes = False
        observation.leave()
    if observation.outer_tracer == cython.NULL:
        return 0
    return call_tracer(observation.outer_tracer, argument, frame, event, value)  # type: ignore[no-any-return]


@cython.cfunc
def _is_interruption(frame: cython.p_void, code: Any) -> cython.bint:
    """Whether a frame is a signal's handler or a weak reference's callback, which may run anywhere."""
    place: cython.int
    arguments: list[Any] = []
    for place in range(code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)):
        found: cython.pointer[PyObject] = slot_of(frame, place)
        argument = None if found == cython.NULL else cython.cast(object, found)
        arguments += argument if place >= code.co_argcount and type(argument) is tuple else [argument]
    for place, argument in enumerate(arguments):
        if place < 2 and isinstance(argument, ReferenceType) and ReferenceType.__call__(argument) is None:
            return True
        if type(argument) is types.FrameType and argument is sys._getframe().f_back:
            return True
    return False


@cython.cfunc
def _functions_with(observation: Observation, code: Any) -> list[Any]:
    """Python 3.10's frames do not tell their function. Most unknown ones are methods of known classes."""
    node: Node
    members = [
        getattr(member, "__func__", member) if type(member) in (classmethod, staticmethod) else member
        for node in list(observation.nodes.values())
        if node.kind == Kind.CLASS
        for member in vars(node.value).values()
    ]
    found = [each for each in members if type(each) is types.FunctionType and each.__code__ is code]
    if not found and gc.get_freeze_count():
        observation.refuse(f"native code calls {code.co_name}, which gc.freeze() hides in Python 3.10")
    return found or [each for each in gc.get_referrers(code) if type(each) is types.FunctionType]


def users_line() -> str:
    """The innermost line outside the standard library, infinirt and the array libraries."""
    frame: Any = sys._getframe()
    libraries = [each.name for each in loaded_libraries()]
    while frame.f_back is not None and (
        is_pythons(name := frame.f_globals.get("__name__"))
        or is_own_module(name)
        or str(name).partition(".")[0] in libraries
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
