"""The disk cache for compiled kernels. It is disposable: whatever is wrong with an entry, it is rebuilt."""

from __future__ import annotations

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs

_FORMAT = 1
_DIGEST_BYTES = hashlib.sha256().digest_size
_INCLUDE = re.compile(r"\binclude\b(?!\s*<[\w][\w/]*(?:\.\w+)?>)")
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'', re.DOTALL)


def cache_dir() -> Path:
    return Path(os.environ.get("INFINIRT_CACHE_DIR") or platformdirs.user_cache_dir("infinirt"))


def entry_path(key: Sequence[str]) -> Path:
    return cache_dir() / hashlib.sha256(json.dumps([_FORMAT, *key]).encode()).hexdigest()


def bare_code(source: str) -> str:
    """C source with its comments and literals blanked."""
    return _COMMENT_OR_STRING.sub(" ", source)


def cached_build(source: str, key: Sequence[str], build: Callable[[], Sequence[bytes]]) -> Sequence[bytes]:
    """Return the outputs of `build`, from disk if it ran before for this source and `key`.

    `key` holds all else that affects the result. Source that includes anything but the toolchain's
    `<headers>` is always built, because those files may have changed.
    """
    if _INCLUDE.search(bare_code(source)):
        return build()
    path = entry_path([source, *key])
    with suppress(OSError):
        if (outputs := _read(path)) is not None:
            return outputs
    built = build()
    with suppress(OSError):  # A read-only or full disk costs only the next compile.
        _write(path, built)
    return built


def _digest(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


def _read(path: Path) -> list[bytes] | None:
    entry = path.read_bytes()
    digest, body = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if _digest(path, body) != digest:
        return None
    sizes, _, payload = body.partition(b"\n")
    outputs = []
    for size in json.loads(sizes):
        outputs.append(payload[:size])
        payload = payload[size:]
    return outputs


def _write(path: Path, outputs: Sequence[bytes]) -> None:
    body = b"".join([json.dumps([len(output) for output in outputs]).encode(), b"\n", *outputs])
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Renaming is atomic, so another process sees a whole entry or none.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(_digest(path, body) + body)
        draft.replace(path)
