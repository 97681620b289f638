"""Follows a call of any callable, up to where Python code takes over."""

from __future__ import annotations

import gc
import inspect
import re
import sys
import types
import warnings
from abc import get_cache_token
from collections import defaultdict
from functools import cached_property, partial
from importlib import _bootstrap
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import numpy as np

from infinirt_core._api.stream import Stream
from infinirt_core._graphed.state.effects import Effects
from infinirt_core._graphed.state.guards import ABSENT, Node
from infinirt_core._graphed.state.natives import RULES
from infinirt_core._interop.libraries import library_of, loaded_libraries
from infinirt_core.plugin.callbacks import call_back

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.state.guards import Via, code_of
    from cython.cimports.infinirt_core._graphed.state.kinds import Kind, has_attributes, id_of
    from cython.cimports.infinirt_core._graphed.state.natives import Rule
    from cython.cimports.infinirt_core._graphed.state.reads import Depth, find_in_class

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graphed.state.kinds import is_own_module, is_pythons, kind_of, native_base

_Function = cython.declare(object, types.FunctionType)
_Method = cython.declare(object, types.MethodType)
_Builtin, _Module = types.BuiltinFunctionType, types.ModuleType
_UNBOUND = cython.declare(
    set, {types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType}
)
_BOUND = (types.BuiltinFunctionType, types.MethodWrapperType)
# A class that stands for all its native subclasses.
_FAMILIES = (BaseException, np.generic, np.dtype)
_PACKS_ARGUMENTS = cython.declare(cython.int, inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
_IS_HEAP_TYPE = 1 << 9
# A replacement field that takes an attribute, as `{0.name}` does.
_FIELD_WITH_PARTS = re.compile(r"\{[^{}:!]*\.")
# What `importlib.import_module` comes to.
_FIND_MODULE = cython.declare(object, _bootstrap._find_and_load)  # type: ignore[attr-defined]
# Each native function's rule, by its module's name or its class, and its own name.
_rules = cython.declare(dict, {})
# Stands for arguments that an iterator has still to give.
UNSEEN = object()


class Calls(Effects):
    if not cython.compiled:
        uses_runtime: bool
        uses_extensions: bool
        on_native: Any

    def pause(self) -> cython.int:
        """Watch nothing until the instruction that is about to run has finished."""
        raise NotImplementedError

    def before_set_up(self, what: str, may_wait: cython.bint) -> cython.int:
        """The call is about to do what later ones may not need. It `may_wait` for another thread."""
        raise NotImplementedError

    def before_extension(self, rule: Rule) -> cython.int:
        raise NotImplementedError

    def call(self, function: Any, args: list[Any], keywords: tuple[Any, ...]) -> cython.int:
        """The last of `args` are those of the `keywords`."""
        node: Node | None = self.node_of(function)
        cls: Any = type(function)
        if cls is _Method:
            return self.call(function.__func__, [function.__self__, *args], keywords)
        target: Node | None = self.node_of(args[0]) if args and self.frozen else None
        is_method = target is not None and target.is_frozen and (cls is _Function or cls in _UNBOUND)
        if (node is not None and node.is_frozen) or (is_method and hasattr(target.cls, function.__name__)):  # type: ignore[union-attr]
            self.consume_all(args, Depth.OBJECTS)
            return self.pause()
        if cls is _Function:
            if is_own_module(module := function.__globals__.get("__name__")) and function is not call_back:
                return self.call_native(function, _rule_for(module, function.__name__), args, keywords)
            if function is _FIND_MODULE and args:
                return self.read_module(args[0])
            code: Any = cython.cast(object, code_of(function))
            if code.co_flags & _PACKS_ARGUMENTS:
                self.consume_all(args, Depth.CONTAINERS)
            return 0
        if cls in _UNBOUND:
            return self.call_native(
                function, _rule_for(function.__objclass__, function.__name__), args, keywords
            )
        if issubclass(cls, _BOUND):
            method = _method_behind(function)
            if method is not None:
                return self.call(method, [function.__self__, *args], keywords)
            home = function.__self__ if isinstance(function.__self__, type) else function.__module__
            return self.call_native(function, _rule_for(home, function.__name__), args, keywords)
        if cls.__name__ == "cython_function_or_method":
            return self.call_native(
                function, _rule_for(function.__module__, function.__name__), args, keywords
            )
        method = self.read_class_attribute(cls, "__call__")
        if type(method) is _Function or type(method) in _UNBOUND:
            return self.call(method, [function, *args], keywords)
        return 0 if method is ABSENT else self.call(getattr(method, "__func__", method), args, keywords)

    def call_class(self, cls: Any, args: list[Any]) -> cython.int:
        self.know_class(cls)
        if cls is type and len(args) != 1:
            return self.refuse("it makes a class")
        if cls is defaultdict and args:
            self.consume_all(args[:1], Depth.CONTAINERS)
        base = cls if is_own_module(cls.__module__) else native_base(cls)
        if base is object:  # Its constructors may pack their arguments.
            return self.consume_all(args, Depth.CONTAINERS)
        return self.call_native(cls, _rule_for(base, "__new__"), args, ())

    def call_native(
        self, function: Any, rule: Rule, args: list[Any], keywords: tuple[Any, ...]
    ) -> cython.int:
        place: cython.Py_ssize_t
        first: Any = args[0] if args else None
        node: Node | None = self.node_of(first)
        is_seen: cython.bint = bool(args) and args[0 if rule == Rule.FORWARD else -1] is not UNSEEN
        if rule == Rule.FORMAT:
            rule = Rule.PURE if type(first) is str and not _FIELD_WITH_PARTS.search(first) else Rule.IMPURE
        if rule == Rule.PURE or rule == Rule.CHANGING:
            if rule == Rule.CHANGING:
                self.write_whole(first)
            for place in range(rule == Rule.CHANGING, len(args)):
                self.consume(args[place], Depth.CONTAINERS)
                if callable(args[place]) and (place or type(function) not in _UNBOUND):
                    _call_unseen(self, args[place])
        elif rule == Rule.EXTENSION or rule == Rule.LIBRARY or rule == Rule.LENDER:
            self.uses_extensions |= rule != Rule.LIBRARY
            self.before_extension(rule)
            self.consume_all(args, Depth.OBJECTS)
            if self.on_native is not None:
                self.on_native(function, args)
        elif rule == Rule.SETTER and is_seen:
            self.write_attribute(first, library_of(type(first)).rules.setters[function])  # type: ignore[union-attr]
        elif rule == Rule.OWN or (rule == Rule.SHALLOW and kind_of(first) == Kind.HANDLE):
            self.uses_runtime |= Stream in map(type, args)
            if callable(first) and kind_of(first) == Kind.OBJECT:
                self.pin(first)
            if rule == Rule.OWN:
                self.consume_all(args, Depth.OWN)
            self.pause()
        elif rule == Rule.SHALLOW:
            for each in args:
                self.know_class(each if isinstance(each, type) else type(each))
        elif rule == Rule.SETTING:  # A guard asks again.
            for library in loaded_libraries():
                function = library.rules.getters.get(function, function)
            self.read(self.anchor(function, ""), Via.CALL, methodcaller("__call__"), None, "")
        elif not is_seen or rule == Rule.IMPURE:
            self.refuse(f"it calls {_name_of(function, first)}, which no replay would do")
        elif rule == Rule.GET_ATTRIBUTE or rule == Rule.SET_ATTRIBUTE:
            if len(args) > 1 and isinstance(args[1], str):
                name = str.__str__(args[1])
                if rule == Rule.GET_ATTRIBUTE:
                    self.read_attribute(first, name)
                else:
                    self.write_attribute(first, name)
                self.consume_all(args[2:], Depth.CONTAINERS)
        elif rule == Rule.GET_DESCRIBED:  # `__torch_function__` is given an attribute's read in this form.
            if len(args) > 1:
                self.read_descriptor(args[1], self.node_of(args[1]), first, first.__name__)
        elif rule == Rule.GET_ATTRIBUTES:
            for path in first.__reduce__()[1]:
                owner, (*steps, last) = args[-1], path.split(".")
                for step in steps:
                    self.read_attribute(owner, step)
                    owner = inspect.getattr_static(owner, step, None)
                    if not self.knows(owner) or hasattr(type(owner), "__get__"):
                        return self.refuse(f"it has native code look up {path}")
                self.read_attribute(owner, last)
        elif rule == Rule.IMPORT:
            self.read_module(first) if len(args) == 1 else self.refuse("it calls __import__ with options")
        elif rule == Rule.ATTRIBUTES:
            if function is vars:
                self.read_attribute(first, "__dict__")
            elif node is not None and has_attributes(node.cls):
                self.consume(self.attributes_node(node).value, Depth.CONTAINERS)
            self.consume(first, Depth.SHALLOW if function is vars else Depth.OBJECTS)
        elif rule == Rule.GET_ITEM or rule == Rule.SET_ITEM:
            if len(args) > 1:
                is_lookup = function.__name__ in ("getitem", "__getitem__")
                if rule == Rule.SET_ITEM or (is_lookup and fills_on_lookup(first, args[1])):
                    self.write_item(first, args[1])
                else:
                    self.read_item(first, args[1])
                self.consume_all(args[2:] if rule == Rule.SET_ITEM else [], Depth.CONTAINERS)
        elif rule == Rule.LENGTH:
            self.read_length(first)
        elif rule == Rule.IDENTITY:
            if id_of(first) in self.inputs:
                self.refuse("it asks for an argument's identity")
            self.consume(first, Depth.SHALLOW if function is id else Depth.CONTAINERS)
            self.pin(first)
        elif rule == Rule.FORWARD:
            if isinstance(first, type):
                return self.call_class(first, args[1:])
            if isinstance(first, partial):
                self.consume(first.keywords, Depth.SHALLOW)
                count = len(args) - len(keywords)
                given = [*first.args, *args[1:count], *first.keywords.values(), *args[count:]]
                return self.call(first.func, given, (*first.keywords, *keywords))
            self.consume_all(args, Depth.CONTAINERS)
            self.call(
                first.__func__ if hasattr(first, "__func__") else first._implementation, args[1:], keywords
            )
        elif rule == Rule.CACHE:
            self.call_cache(first, args[1:], keywords)
        elif rule == Rule.CONTEXT:
            self.call_context(function.__name__, first)
            self.consume_all(args[1:], Depth.CONTAINERS)
        elif rule == Rule.ABSTRACT:
            self.know_class(args[-1] if isinstance(args[-1], type) else type(args[-1]))
            self.call(get_cache_token, [], ())
            self.pause()
        elif rule == Rule.WARN:  # If it is shown, Python code runs.
            self.read_attribute(self.anchor(warnings, "warnings").value, "filters")
            self.consume_all([*args, warnings.filters], Depth.CONTAINERS)
        elif rule == Rule.LOCK and node is not None and not node.is_frozen and not _is_filling_property():
            self.before_set_up(f"it takes the lock {self.path_of(first)}", True)
        return 0

    def read_item(self, value: Any, key: Any) -> cython.int:
        """A library turns the sequences in a subscript into arrays, as its functions would."""
        if self.on_native is not None and _is_array(value):
            parts = key if type(key) is tuple else (key,)
            self.on_native(None, [each for each in parts if not _is_array(each)])
        return Effects.read_item(self, value, key)

    def read_module(self, name: Any) -> cython.int:
        """An import reads `sys.modules`. The modules that it runs for the first time are not watched."""
        modules: Node = self.anchor(sys.modules, "sys.modules")
        for each in (name, name.partition(".")[0]):
            self.read(modules, Via.KEY, each, None, (each,))
        if name not in sys.modules:
            self.read_attribute(self.anchor(sys, "sys").value, "path")
            self.consume(sys.path, Depth.CONTAINERS)
            self.before_write(modules, (name,))
        return self.pause()

    def consume_all(self, args: list[Any], depth: Depth) -> cython.int:
        for each in args:
            self.consume(each, depth)
        return 0

    def call_cache(self, cache: Any, args: list[Any], keywords: tuple[Any, ...]) -> cython.int:
        """A call of an `lru_cache` is a read of its table, whose key this makes as the cache does."""
        held = [each for each in gc.get_referents(cache) if each is not vars(cache)]
        settings = cache.cache_info()
        if self.node_of(cache) is None or settings.maxsize == 0:
            return self.call(cache.__wrapped__, args, keywords)
        count, is_typed = len(args) - len(keywords), cache.cache_parameters()["typed"]
        key: Any = tuple(args[:count])
        if keywords:
            mark = [each for each in held if type(each) is object][-1]
            key += (mark, *[each for pair in zip(keywords, args[count:], strict=True) for each in pair])
        if is_typed:
            key += tuple(map(type, args))
        elif len(key) == 1 and type(key[0]) in (int, str):
            key = key[0]
        table = [each for each in held if type(each) is dict][-1]
        self.consume_all(args, Depth.CONTAINERS)
        try:
            is_there = key in table
        except TypeError:  # The call raises it too.
            return 0
        if not is_there:
            self.before_set_up(f"it fills the cache of {_name_of(cache.__wrapped__, None)}", False)
            self.undoing.append(partial(table.pop, key, None))
            return self.pause()
        self.anchor(table, f"the cache of {_name_of(cache.__wrapped__, None)}")
        self.read_item(table, key)
        result = cache(*args[:count], **dict(zip(keywords, args[count:], strict=True)))
        self.know(result, cython.cast(Node, self.node_of(table)), "")
        if self.node_of(result) is not None:
            self.pin(result)
            self.anchors.append(self.node_of(result))  # type: ignore[arg-type]
        return 0

    def call_context(self, name: Any, variable: Any) -> cython.int:
        node: Node | None = self.node_of(variable)
        if node is not None and name == "get":
            self.read(node, Via.CALL, methodcaller("get"), name, "")
        elif node is not None:
            self.write_place(
                node, Via.CALL, methodcaller("get"), "get", "", partial(_restore_variable, variable)
            )
        return 0


def fills_on_lookup(container: Any, key: object) -> cython.bint:
    """Whether reading an item will store one."""
    if type(container) is dict or not isinstance(container, defaultdict):
        return False
    try:
        return not dict.__contains__(container, key)
    except TypeError:
        return False


@cython.cfunc
def _is_array(value: object) -> cython.bint:
    return kind_of(value) in (Kind.ARRAY, Kind.WEIGHT)


def _is_filling_property() -> bool:
    """Before Python 3.12 that takes a lock, which guards only a write that is followed anyway."""
    return sys._getframe().f_code is cached_property.__get__.__code__


@cython.cfunc
def _call_unseen(calls: Calls, function: Any) -> cython.int:
    """A native function may call an argument, as `map` does, with values that no instruction shows."""
    kind: Kind = kind_of(function)
    if kind in (Kind.FUNCTION, Kind.OBJECT, Kind.HANDLE, Kind.ARRAY, Kind.WEIGHT):
        return 0
    if function is len or function is type or type(getattr(function, "__func__", None)) is _Function:
        return 0
    is_bound = issubclass(type(function), _BOUND) and _method_behind(function) is not None
    rule: Rule = (
        _rule_for(function.__objclass__, function.__name__) if type(function) in _UNBOUND else Rule.PURE
    )
    if is_bound and _rule_for(_method_behind(function).__objclass__, function.__name__) == Rule.GET_ITEM:
        return calls.consume(function.__self__, Depth.CONTAINERS)
    if rule == Rule.CHANGING or type(function).__name__ == "attrgetter":
        return calls.refuse(f"it has native code call {_name_of(function, None)}")
    if kind == Kind.CLASS and not is_pythons(native_base(function).__module__):
        return calls.consume(function, Depth.SHALLOW)
    return calls.call(function, [UNSEEN], ())


@cython.cfunc
def _method_behind(bound: Any) -> Any:
    """The descriptor of a native method, or None for a function."""
    owner = bound.__self__
    if owner is None or (issubclass(type(owner), _Module) and issubclass(type(bound), _Builtin)):
        return None
    name = bound.__name__
    for base in type(owner).__mro__ + (owner.__mro__ if isinstance(owner, type) else ()):
        found = find_in_class(base, name)
        if found != cython.NULL and type(cython.cast(object, found)) in _UNBOUND:
            return cython.cast(object, found)
    return None


@cython.cfunc
def _rule_for(home: Any, name: Any) -> Rule:
    """`home` is a module's name or a class."""
    if (rule := _rules.get((home, name))) is None:
        rule = _rules[home, name] = _look_up(home, name)
    return rule


@cython.cfunc
def _look_up(home: Any, name: Any) -> Any:
    is_class = isinstance(home, type)
    module = str(home.__module__ if is_class else home)
    if is_own_module(module):
        return RULES.get(("infinirt", name), Rule.OWN)
    if is_class and name == "__call__" and issubclass(home, type):  # pybind11's classes share a metaclass.
        return Rule.FORWARD
    # An extension's class that names no module is said to be of `builtins`, whose own are never on the heap.
    if not is_pythons(module) or (
        is_class
        and module == "builtins"
        and home.__flags__ & _IS_HEAP_TYPE
        and not issubclass(home, BaseException)
    ):
        member = getattr(home if is_class else sys.modules.get(module), name, None)
        for library in loaded_libraries():
            rules = library.rules
            listed = {Rule.SETTER: rules.setters, Rule.SETTING: rules.getters, Rule.IMPURE: rules.impure}
            for rule, members in listed.items():
                if any([each is member for each in members]):
                    return rule
            if library.name == module.partition(".")[0]:
                return Rule.LIBRARY if library.is_watched else Rule.LENDER
        return Rule.EXTENSION
    if is_class:
        families = [home, *[each for each in _FAMILIES if issubclass(home, each)]]
        owners = [f"{each.__module__}.{each.__name__}" for each in families]
        owners += [module] if module == "itertools" else []
    else:
        owners = ["numpy" if module.startswith("numpy._core") else module]
    for key in [(owner, each) for owner in owners for each in (name, "*")]:
        if key in RULES:
            return RULES[key]
    return Rule.IMPURE


@cython.cfunc
def _name_of(function: Any, first: object) -> str:
    if getattr(function, "__name__", "") == "__call__":
        function = first
    return str(getattr(function, "__qualname__", None) or type(function).__qualname__)


def _restore_variable(variable: Any, value: object) -> None:
    if value is not ABSENT:
        variable.set(value)
