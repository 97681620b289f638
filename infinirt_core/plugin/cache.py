"""The disk cache for compiled kernels. It is disposable: whatever is wrong with an entry, it is rebuilt.

An entry is code that will run, so it is read only if no other user could have written it.
"""

from __future__ import annotations

import hashlib
import json
import os
import stat
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs

_FORMAT = 1
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_dir() -> Path:
    chosen = os.environ.get("INFINIRT_CACHE_DIR", "").strip()
    return Path(os.path.expanduser(chosen) or platformdirs.user_cache_dir("infinirt"))


def _entry_path(key: Sequence[str]) -> Path:
    return cache_dir() / hashlib.sha256(json.dumps([_FORMAT, *key]).encode()).hexdigest()


def cached_build(key: Sequence[str], build: Callable[[], Sequence[bytes]]) -> Sequence[bytes]:
    """Return the outputs of `build`, from disk if it ran before. `key` holds all that affects them."""
    if (outputs := read_entry(key)) is None:
        outputs = list(build())
        with suppress(OSError):  # A read-only or full disk costs only the next compile.
            write_entry(key, outputs)
    return outputs


def read_entry(key: Sequence[str]) -> list[bytes] | None:
    """What `write_entry` stored, or None if that is missing, damaged or not to be trusted."""
    path = _entry_path(key)
    try:
        if not _is_private(os.stat(path.parent)):
            warnings.warn(
                f"other users can write to {path.parent}, so it is not used as a cache", stacklevel=1
            )
            return None
        with open(path, "rb") as file:
            entry = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    digest, body = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if _digest(path, body) != digest:
        return None
    sizes, _, payload = body.partition(b"\n")
    outputs = []
    for size in json.loads(sizes):
        outputs.append(payload[:size])
        payload = payload[size:]
    return outputs


def write_entry(key: Sequence[str], outputs: Sequence[bytes]) -> None:
    """Store the outputs, or raise `OSError`."""
    path = _entry_path(key)
    body = b"".join([json.dumps([len(output) for output in outputs]).encode(), b"\n", *outputs])
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(os.stat(path.parent)):
        raise PermissionError(f"other users can write to {path.parent}; set INFINIRT_CACHE_DIR to your own")
    # Renaming is atomic, so another process sees a whole entry or none.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(_digest(path, body) + body)
        draft.chmod(0o644)
        draft.replace(path)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()
