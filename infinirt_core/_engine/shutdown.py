"""Finishes queued work when Python exits, and prints the failures that no wait has raised."""

from __future__ import annotations

import atexit
import sys
import threading
from contextlib import suppress
from time import monotonic, sleep

from infinirt_core._engine.context import Context, contexts
from infinirt_core._engine.host_call import skip_later_calls
from infinirt_core.plugin.errors import DeviceLostError, Error, WaitTimeoutError

_LOOK_SECONDS = 0.25
_NOTICE_SECONDS = 10
# After an uncaught exception, the code that would have let a host function return may never have run.
_PATIENCE_AFTER_ERROR_SECONDS = 5


class _LastHandler:
    """Python drops the exit handlers after it has run them all, so the destructor runs after the user's."""

    is_exiting = False

    def __call__(self) -> None:
        self.is_exiting = True

    def __del__(self) -> None:
        if self.is_exiting:  # A forked child drops its parent's handlers without running them.
            _shut_down()


def finish_work_at_exit() -> None:
    atexit.register(_LastHandler())


def finish_before_earlier_handlers(dlpack_type: int) -> None:
    """Finish the work of some devices before the exit handler in which another library resets them."""
    atexit.register(_give_up, dlpack_type)


def _give_up(dlpack_type: int) -> None:
    theirs = [context for context in _usable() if context.dlpack_type == dlpack_type]
    _finish_all(theirs)
    for context in theirs:
        context.driver.lost = DeviceLostError("another library resets it at exit")


def _usable() -> list[Context]:
    return [context for context in contexts.values() if context.driver.lost is None]


def _shut_down() -> None:
    usable = _usable()
    try:
        _finish_all(usable)
    finally:
        skip_later_calls()
    # A host function that takes the GIL while Python goes down would take the backend's thread with it.
    deadline = monotonic() + _LOOK_SECONDS
    while any(context.driver.host_threads for context in usable) and monotonic() < deadline:
        sleep(0.001)


def _finish_all(usable: list[Context]) -> None:
    try:
        for context in usable:
            if reason := _finish(context):
                _say(f"work that was queued on {context.driver.name} was abandoned at exit: {reason}")
    except KeyboardInterrupt:
        _say("queued work was abandoned at exit: the wait was interrupted")
    for context in usable:
        for queue in context.queues:
            if queue.failure is not None and not queue.failure.is_reported:
                _say("queued work failed, and the program never waited for it:")
                sys.excepthook(type(error := queue.failure.error()), error, None)


def _finish(context: Context) -> str:
    """Wait for the device's work, and return the reason if that had to be given up."""
    began, was_deadlocked, has_said = monotonic(), False, False
    cause = getattr(sys, "last_value", None)
    for queue in [queue for queue in context.queues if queue.recorder is None]:
        while not queue.poll() and context.driver.lost is None:
            try:
                with suppress(WaitTimeoutError):
                    queue.drain(monotonic() + _LOOK_SECONDS)
                    break
            except Error as error:
                queue.fail(error, 0, False)
                break
            waited, is_deadlocked = monotonic() - began, _is_deadlocked(context)
            if is_deadlocked and was_deadlocked:
                return "a host function waits for something that no thread is left to do"
            if isinstance(cause, KeyboardInterrupt) or (cause and waited > _PATIENCE_AFTER_ERROR_SECONDS):
                return f"the program ended with {cause!r}"
            if waited > _NOTICE_SECONDS and not has_said:
                _say(f"waiting at exit for the work on {queue.name}; Ctrl-C abandons it")
            was_deadlocked, has_said = is_deadlocked, waited > _NOTICE_SECONDS
    return ""


def _is_deadlocked(context: Context) -> bool:
    """Whether a host function is running, and every other thread waits with no timeout, or is our own."""
    ours = {thread.ident for thread in threading.enumerate() if thread.name.startswith("infinirt-")}
    ours = (ours - context.driver.host_threads) | {threading.get_ident()}
    frames = [frame for thread, frame in sys._current_frames().items() if thread not in ours]
    return bool(context.driver.host_threads) and all(
        frame.f_code is threading.Condition.wait.__code__ and frame.f_locals["timeout"] is None
        for frame in frames
    )


def _say(text: str) -> None:
    print(f"infinirt: {text}", file=sys.stderr)
