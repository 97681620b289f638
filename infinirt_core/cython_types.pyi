# Cython's pure-Python mode as a type checker should see it: C numbers are Python numbers, and C pointers
# are unchecked. It ships with the package, because users' checkers have no Cython.
import builtins
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeAlias, TypeVar, overload

_T = TypeVar("_T")
_Pointer = TypeVar("_Pointer")

int: TypeAlias = builtins.int
uint: TypeAlias = builtins.int
char: TypeAlias = builtins.int
longlong: TypeAlias = builtins.int
ulong: TypeAlias = builtins.int
ulonglong: TypeAlias = builtins.int
size_t: TypeAlias = builtins.int
Py_ssize_t: TypeAlias = builtins.int
bint: TypeAlias = builtins.bool
double: TypeAlias = builtins.float
float: TypeAlias = builtins.float
void: TypeAlias = None
p_void: TypeAlias = Any
pp_void: TypeAlias = Any
p_char: TypeAlias = Any
p_const_char: TypeAlias = Any
p_uint: TypeAlias = Any
p_uchar: TypeAlias = Any
p_const_void: TypeAlias = Any
p_long: TypeAlias = Any
p_int: TypeAlias = Any
p_float: TypeAlias = Any
p_double: TypeAlias = Any
p_ulonglong: TypeAlias = Any
p_size_t: TypeAlias = Any
p_longlong: TypeAlias = Any
NULL: Any
compiled: builtins.bool

class pointer(Any, Generic[_Pointer]):  # type: ignore[misc]
    def __add__(self, offset: builtins.int) -> pointer[_Pointer]: ...

class _Scope(AbstractContextManager[None, None]):
    def __call__(self, function: _T) -> _T: ...
    def __exit__(self, *exc_info: object) -> None: ...

nogil: _Scope
gil: _Scope

def cfunc(function: _T) -> _T: ...
def cclass(cls: _T) -> _T: ...
def final(cls: _T) -> _T: ...
def no_gc(cls: _T) -> _T: ...
def inline(function: _T) -> _T: ...
def annotation_typing(enabled: builtins.bool) -> Callable[[_T], _T]: ...
def cdivision(enabled: builtins.bool) -> Callable[[_T], _T]: ...
def exceptval(value: object = ..., *, check: builtins.bool = ...) -> Callable[[_T], _T]: ...
@overload
def cast(target: type[_T], value: object) -> _T: ...
@overload
def cast(target: object, value: object) -> Any: ...
@overload
def declare(target: type[object], value: None) -> Any: ...
@overload
def declare(target: type[_T], value: object = ...) -> _T: ...
@overload
def declare(target: object, value: object = ...) -> Any: ...
def address(value: object) -> Any: ...
def sizeof(target: object) -> builtins.int: ...
