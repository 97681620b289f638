"""Events that can be recorded again, which older CANN does not have."""

from __future__ import annotations

import itertools
import threading
from dataclasses import dataclass, field

from infinirt_ascend.acl import Acl

_CAN_BE_WAITED_FOR, _KEEPS_TIME = 1, 8
_EVENT_COMPLETE = 1


class Events:
    def __init__(self, acl: Acl) -> None:
        self._acl = acl

    def create(self, timing: bool) -> int:
        return self._acl.get("aclrtCreateEventExWithFlag", _flags(timing))

    def destroy(self, event: int) -> None:
        self._acl.call("aclrtDestroyEvent", event)

    def native(self, event: int) -> int:
        return event

    def record(self, event: int, stream: int) -> None:
        self._acl.call("aclrtRecordEvent", self.native(event), stream)

    def wait(self, stream: int, event: int) -> None:
        self._acl.call("aclrtStreamWaitEvent", stream, self.native(event))

    def is_reached(self, event: int) -> bool:
        return self._is_complete(self.native(event))

    def forget_stream(self, stream: int) -> None:
        """Note that a stream, which is idle, is about to go."""

    def _is_complete(self, native: int) -> bool:
        return self._acl.get_last("aclrtQueryEventStatus", native) == _EVENT_COMPLETE


@dataclass(eq=False)
class _Record:
    native: int
    streams: set[int] = field(default_factory=set)


class SingleUseEvents(Events):
    """Makes a native event for each record, and destroys it once the streams that used it are idle."""

    def __init__(self, acl: Acl) -> None:
        super().__init__(acl)
        self._numbers = itertools.count(1)
        self._timing: dict[int, bool] = {}
        self._latest: dict[int, _Record] = {}
        self._replaced: list[_Record] = []
        self._lock = threading.RLock()

    def create(self, timing: bool) -> int:
        self._timing[event := next(self._numbers)] = timing
        return event

    def destroy(self, event: int) -> None:
        with self._lock:
            self._retire(event)
            del self._timing[event]

    def native(self, event: int) -> int:
        return self._latest[event].native

    def record(self, event: int, stream: int) -> None:
        with self._lock:
            fresh = _Record(self._acl.get("aclrtCreateEventWithFlag", _flags(self._timing[event])))
            self._retire(event)
            self._latest[event] = fresh
            super().record(event, stream)

    def wait(self, stream: int, event: int) -> None:
        with self._lock:
            self._latest[event].streams.add(stream)
            super().wait(stream, event)

    def is_reached(self, event: int) -> bool:
        with self._lock:
            return super().is_reached(event)

    def forget_stream(self, stream: int) -> None:
        with self._lock:
            for record in (*self._latest.values(), *self._replaced):
                record.streams.discard(stream)

    def _retire(self, event: int) -> None:
        if event in self._latest:
            self._replaced.append(self._latest.pop(event))
        for record in self._replaced[:2]:
            self._replaced.remove(record)
            if self._is_complete(record.native) and all(map(self._acl.is_idle, record.streams)):
                super().destroy(record.native)
            else:
                self._replaced.append(record)


def _flags(timing: bool) -> int:
    return _CAN_BE_WAITED_FOR | _KEEPS_TIME * timing
