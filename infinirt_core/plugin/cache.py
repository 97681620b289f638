"""The disk cache for compiled kernels. It is disposable: whatever is wrong with an entry, it is rebuilt.

An entry is code that will run, so it is read only if no other user could have written it.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from infinirt_core.plugin.errors import ArgumentError
from infinirt_core.plugin.library import file_identity

DEFAULT_MIB = 1024
_BLOCK_BYTES = 4096
_FAR_FUTURE = 2**31 - 1
_ENTRY_NAME = re.compile("[0-9a-f]{64}")
_FORMAT = "2"
_DIGEST_BYTES = hashlib.sha256().digest_size
_INCLUDE = re.compile(r"\binclude\b(?!\s*<[\w][\w/]*(?:\.\w+)?>)")
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'', re.DOTALL)


def cache_dir() -> Path:
    """Return the cache's folder, which may not exist yet."""
    return Path(_folder())


def _folder() -> str:
    return _folder_for(*map(os.environ.get, ("INFINIRT_CACHE_DIR", "XDG_CACHE_HOME", "HOME")))


@cache
def _folder_for(chosen: str | None, *defaults: str | None) -> str:
    return os.path.expanduser((chosen or "").strip()) or platformdirs.user_cache_dir("infinirt")


def _entry_name(key: Sequence[str]) -> str:
    spelled = "".join([f"{len(part)} {part}" for part in (_FORMAT, *key)])
    return hashlib.sha256(spelled.encode(errors="surrogatepass")).hexdigest()


def digest_of_files(paths: Iterable[str | Path], *facts: str) -> str:
    """Return a short part of a key, which changes when one of the files is replaced."""
    return _entry_name([*sorted(map(file_identity, paths)), *facts])


def cached_outputs(key: Sequence[str], build: Callable[[], Sequence[bytes]]) -> Sequence[bytes]:
    """Return the outputs of `build`, from disk if it ran before. `key` holds all that affects them."""
    if (outputs := read_entry(key)) is None:
        outputs = list(build())
        with suppress(OSError):  # A read-only or full disk costs only the next compile.
            write_entry(key, outputs)
    return outputs


def bare_code(source: str) -> str:
    """Return C source with its comments and literals blanked."""
    return _COMMENT_OR_STRING.sub(" ", source)


def includes_own_files(source: str) -> bool:
    """Say whether C source may include anything but the toolchain's `<headers>`."""
    return bool(_INCLUDE.search(bare_code(source)))


def cached_build(source: str, key: Sequence[str], build: Callable[[], Sequence[bytes]]) -> Sequence[bytes]:
    """As `cached_outputs`, for a plugin that runs a compiler of its own.

    Source that includes anything but the toolchain's `<headers>` is always built, because those files may
    have changed.
    """
    return build() if includes_own_files(source) else cached_outputs([source, *key], build)


def read_entry(key: Sequence[str]) -> list[bytes] | None:
    """Return what `write_entry` stored, or None if that is missing, damaged or writable by others."""
    folder, name = _folder(), _entry_name(key)
    try:
        if not _is_private(os.stat(folder)):
            warnings.warn(f"other users can write to {folder}, so it is not used as a cache", stacklevel=1)
            return None
        with open(f"{folder}/{name}", "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            entry = file.read(status.st_size) if _is_private(status) else b""
    except OSError:
        return None
    digest, body = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if _digest(name, body) != digest:
        return None
    sizes, _, payload = body.partition(b"\n")
    outputs = []
    for size in map(int, sizes.split()):
        outputs.append(payload[:size])
        payload = payload[size:]
    return outputs


def write_entry(key: Sequence[str], outputs: Sequence[bytes], is_precious: bool = False) -> None:
    """Store the outputs, or raise `OSError`. When the cache is full, precious entries go last."""
    path = cache_dir() / _entry_name(key)
    body = b"".join([b" ".join(b"%d" % len(output) for output in outputs), b"\n", *outputs])
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(os.stat(path.parent)):
        raise PermissionError(f"other users can write to {path.parent}; set INFINIRT_CACHE_DIR to your own")
    # Renaming is atomic, so another process sees a whole entry or none.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(_digest(path.name, body) + body)
        draft.chmod(0o644)
        if is_precious:
            os.utime(draft, (_FAR_FUTURE, _FAR_FUTURE))
        draft.replace(path)
    # Listing the folder is slow, and processes share no count. So an entry's digest decides by lot, with odds
    # that make it all but certain to happen before the room that `_trim` left is used up.
    limit = _size_limit()
    if int(path.name[:8], 16) / 16**8 * limit < 128 * (len(body) + _BLOCK_BYTES):
        _trim(path.parent, limit - limit // 8)


def _size_limit() -> int:
    given = os.environ.get("INFINIRT_CACHE_MIB", "").strip() or str(DEFAULT_MIB)
    if not given.isdecimal():
        raise ArgumentError(f"INFINIRT_CACHE_MIB must be a whole number of MiB, not {given!r}")
    return int(given) << 20


def _trim(folder: Path, nbytes: int) -> None:
    """Delete the entries that were used longest ago, until the rest take at most `nbytes` of the disk."""
    entries = []
    for entry in os.scandir(folder):
        with suppress(OSError):  # Another process may be trimming too.
            if _ENTRY_NAME.fullmatch(entry.name):
                status = entry.stat()
                size = -(-status.st_size // _BLOCK_BYTES) * _BLOCK_BYTES
                entries.append((max(status.st_atime, status.st_mtime), size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        nbytes -= size
        if nbytes < 0:
            with suppress(OSError):
                os.unlink(path)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + body).digest()
