"""What Python's and NumPy's native functions do. One that is not listed here is not pure."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.state.natives import Rule

_READERS = (
    "copy __copy__ count index keys values items fromkeys __iter__ __reversed__ __eq__ __ne__ __repr__ __or__"
)
_SET_READERS = "union intersection difference symmetric_difference isdisjoint issubset issuperset"
_ITEMS = "get __getitem__ __contains__"
_CONTAINERS = (
    "builtins.list builtins.dict builtins.set "
    "collections.OrderedDict collections.defaultdict collections.deque"
)
# A rule, the modules or classes that it is for, and their members. `*` is each that no other row has.
_TABLE = (
    (Rule.PURE, "builtins",
     "abs all any ascii bin chr divmod format hex iter max min next oct ord pow repr round"),
    (Rule.PURE, "builtins", "sorted sum"),
    (Rule.PURE, "math cmath _bisect _struct _string unicodedata binascii _codecs _sre _json _typing", "*"),
    (Rule.IMPURE, "_bisect", "insort insort_left insort_right"),
    (Rule.IMPURE, "_codecs", "register unregister register_error"),
    (Rule.PURE, "_operator",
     "add sub mul truediv floordiv mod pow matmul neg pos abs invert index not_ truth"),
    (Rule.PURE, "_operator", "and_ or_ xor lshift rshift eq ne lt le gt ge is_ is_not concat"),
    (Rule.PURE, "_functools", "reduce cmp_to_key"),
    (Rule.PURE, "sys", "intern getdefaultencoding getfilesystemencoding exc_info exception is_finalizing"),
    (Rule.PURE, "posix", "fspath _path_normpath _path_splitroot_ex"),
    (Rule.PURE, "_contextvars", "copy_context"),
    (Rule.SHALLOW, "builtins", "isinstance issubclass callable globals"),
    (Rule.GET_ATTRIBUTE, "builtins", "getattr hasattr"),
    (Rule.SET_ATTRIBUTE, "builtins", "setattr delattr"),
    (Rule.ATTRIBUTES, "builtins", "vars"),
    (Rule.LENGTH, "builtins", "len"),
    (Rule.IDENTITY, "builtins", "id hash"),
    (Rule.GET_ITEM, "_operator", "getitem contains"),
    (Rule.SET_ITEM, "_operator", "setitem"),
    (Rule.ABSTRACT, "_abc", "_abc_instancecheck _abc_subclasscheck"),
    (Rule.SETTING, "sys _abc _thread posix", "getrecursionlimit get_cache_token get_ident getpid"),
    (Rule.IMPORT, "builtins", "__import__"),
    (Rule.WARN, "_warnings", "warn"),
    # Values, and what is made of them.
    (Rule.PURE, "builtins.bool builtins.int builtins.float builtins.complex builtins.str builtins.bytes",
     "*"),
    (Rule.PURE, "builtins.tuple builtins.frozenset builtins.range builtins.slice builtins.BaseException",
     "*"),
    (Rule.PURE, "builtins.bytearray builtins.memoryview array.array re.Pattern re.Match _struct.Struct", "*"),
    (Rule.PURE, "builtins.dict_keys builtins.dict_values builtins.dict_items builtins.mappingproxy", "*"),
    (Rule.PURE, "builtins.odict_keys builtins.odict_values builtins.odict_items types.SimpleNamespace", "*"),
    (Rule.PURE, "builtins.enumerate builtins.zip builtins.map builtins.filter builtins.reversed", "*"),
    (Rule.PURE, "builtins.generator builtins.coroutine builtins.list_iterator builtins.tuple_iterator", "*"),
    (Rule.PURE, "itertools types.GenericAlias builtins.method functools.partial operator.itemgetter", "*"),
    (Rule.PURE, "builtins.property builtins.staticmethod builtins.classmethod builtins.function",
     "__new__ __get__"),
    (Rule.PURE, "builtins.property", "__init__"),
    (Rule.PURE, "operator.attrgetter functools._lru_cache_wrapper weakref.ReferenceType", "__new__"),
    (Rule.PURE, "_contextvars.ContextVar _thread.lock _thread.RLock", "__new__"),
    (Rule.PURE, "_contextvars.Context", "run"),
    (Rule.PURE, "_thread", "allocate_lock"),
    (Rule.PURE, "weakref.ReferenceType", "__call__ __init__ __hash__ __eq__"),
    (Rule.FORMAT, "builtins.str", "format format_map"),
    (Rule.GET_DESCRIBED, "builtins.getset_descriptor builtins.member_descriptor", "__get__"),
    (Rule.GET_ATTRIBUTES, "operator.attrgetter", "__call__"),
    (Rule.FORWARD,
     "functools.partial numpy._ArrayFunctionDispatcher builtins.instancemethod builtins.staticmethod",
     "__call__"),
    (Rule.CACHE, "functools._lru_cache_wrapper", "__call__"),
    (Rule.CONTEXT, "_contextvars.ContextVar", "get set reset"),
    (Rule.LOCK, "_thread.lock _thread.RLock", "acquire __enter__"),
    (Rule.SHALLOW, "_thread.lock _thread.RLock", "release __exit__"),
    # Objects and containers.
    (Rule.SHALLOW, "builtins.object builtins.super", "__new__ __init__ __eq__ __ne__ __subclasshook__"),
    (Rule.SHALLOW, "builtins.type", "__new__ __instancecheck__ __subclasscheck__ mro"),
    (Rule.FORWARD, "builtins.type", "__call__"),
    (Rule.IDENTITY, "builtins.object", "__hash__ __repr__ __str__"),
    (Rule.ATTRIBUTES, "builtins.object", "__reduce_ex__ __reduce__ __getstate__"),
    (Rule.GET_ATTRIBUTE, "builtins.object builtins.type builtins.module _thread._local", "__getattribute__"),
    (Rule.SET_ATTRIBUTE, "builtins.object builtins.type builtins.module _thread._local",
     "__setattr__ __delattr__"),
    (Rule.GET_ATTRIBUTE, _CONTAINERS, "__getattribute__"),
    (Rule.CHANGING, _CONTAINERS, "*"),
    (Rule.PURE, _CONTAINERS, f"__new__ {_READERS} {_SET_READERS}"),
    (Rule.ATTRIBUTES, _CONTAINERS, "__reduce__"),
    (Rule.GET_ITEM, _CONTAINERS, _ITEMS),
    (Rule.SET_ITEM, _CONTAINERS, "__setitem__"),
    (Rule.LENGTH, _CONTAINERS, "__len__"),
    # A foreign function is an extension's.
    (Rule.EXTENSION, "_ctypes.CFuncPtr", "__call__"),
    (Rule.PURE, "_ctypes._SimpleCData _ctypes.Array _ctypes.Structure", "__new__"),
    (Rule.PURE, "_ctypes", "byref sizeof addressof"),
    # NumPy. A write to an array shows in its bytes.
    (Rule.PURE, "numpy.ndarray numpy.generic numpy.dtype numpy.ufunc numpy.flatiter numpy.broadcast", "*"),
    (Rule.IMPURE, "numpy.ndarray", "tofile dump resize setflags"),
    (Rule.IMPURE, "numpy.datetime64", "__new__"),
    (Rule.PURE, "numpy",
     "array asarray asanyarray ascontiguousarray asfortranarray arange zeros empty empty_like"),
    (Rule.PURE, "numpy",
     "frombuffer fromiter concatenate where copyto putmask dot vdot inner c_einsum correlate"),
    (Rule.PURE, "numpy",
     "correlate2 interp bincount count_nonzero lexsort packbits unpackbits unravel_index"),
    (Rule.PURE, "numpy",
     "ravel_multi_index result_type promote_types can_cast min_scalar_type _monotonicity"),
    (Rule.PURE, "numpy", "normalize_axis_index may_share_memory shares_memory _make_extobj _get_extobj_dict"),
    (Rule.PURE, "numpy._array_converter", "*"),
    # infinirt's own calls that tell the state of the device, and those that only keep their arguments.
    (Rule.IMPURE, "infinirt", "mem_info memory_stats query elapsed_time set_memory_limit trim"),
    (Rule.SHALLOW, "infinirt", "call eager _call_eagerly"),
)  # fmt: skip
RULES = {
    (owner, name): int(rule)
    for rule, owners, names in _TABLE
    for owner in owners.split()
    for name in names.split()
}
