"""How much of the host's memory this process may use."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache

_LIMIT_FILES = {"": ("", "memory.max"), "memory": ("/memory", "memory.limit_in_bytes")}


@cache
def usable_host_bytes(groups: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> int:
    """The machine's memory, or the lowest limit of the control groups (a container's) that it runs in."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError), open(groups) as lines:
        for _, controllers, group in (line.strip().split(":", 2) for line in lines):
            if controllers in _LIMIT_FILES:
                mount, name = _LIMIT_FILES[controllers]
                parts = group.rstrip("/").split("/")
                for depth in range(len(parts)):
                    path = os.path.join(root + mount, *parts[1 : depth + 1], name)
                    with suppress(OSError, ValueError), open(path) as file:  # No limit is written "max".
                        limits.append(int(file.read()))
    return min(limits)
