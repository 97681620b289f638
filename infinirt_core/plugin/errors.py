"""Every error that infinirt raises."""

from __future__ import annotations


class Error(Exception):
    """Base of all infinirt errors. `code` and `text` are the vendor's, where there is one."""

    def __init__(self, message: str, *, code: int | None = None, text: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.text = text


class ArgumentError(Error, ValueError):
    """An argument has a value that the call cannot take."""


class ArgumentTypeError(Error, TypeError):
    """An argument has the wrong type, or there are too many or too few."""


class InvalidIndexError(Error, IndexError):
    """An index does not fit the buffer or tensor."""


class DeviceMismatchError(ArgumentError):
    """An object of one device was given to another."""


class StateError(Error, RuntimeError):
    """The object is not in a state that allows the call."""


class ClosedError(StateError):
    """The object, or something it uses, was closed or freed."""


class CaptureError(StateError):
    """A call broke the rules of graph capture."""


class UnsupportedError(Error, NotImplementedError):
    """The device cannot do this."""


class CompileError(Error):
    """Kernel source did not compile, or an image did not load."""


class OutOfMemoryError(Error, MemoryError):
    """Device or pinned memory ran out. The message says what is in use, cached and held by graphs."""


class ResourceLimitError(Error):
    """A limit other than memory was reached."""


class WaitTimeoutError(Error, TimeoutError):
    """A wait ran out of time. The work goes on."""


class DeviceError(Error):
    """The device or its driver reported a failure."""


class DeviceLostError(DeviceError):
    """The device cannot be used again in this process: it has failed, or was opened before a `fork`."""


class HostFunctionError(Error):
    """A function queued by `Stream.call` raised. Its exception is the `__cause__`."""


class CheckError(Error):
    """Checking mode, or `Graph.verify`, found a fault in the program."""


class PluginError(Error):
    """A plugin is broken, or does not fit this core."""


class IncompatiblePluginError(PluginError):
    """A plugin was written for another version of the plugin interface."""


class DeviceNotFoundError(Error, LookupError):
    """No device fits the request. A plugin's `probe` raises it when its library sees no hardware."""


class LibraryNotFoundError(DeviceNotFoundError):
    """A vendor's library is missing, unusable or too old."""


class EagerWarning(UserWarning):
    """A graphed function keeps running eagerly. It is given once for each function and cause."""


class Uncapturable(BaseException):
    """Says why a graphed call must run eagerly. It never leaves that call."""
