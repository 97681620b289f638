from concurrent.futures import ThreadPoolExecutor

import pytest

from infinirt_core.conformance.fixtures import AXPY_SOURCE
from infinirt_core.plugin.cache import cached_build, cached_outputs, read_entry, write_entry
from tests.support import run_script


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("INFINIRT_CACHE_DIR", str(tmp_path / "caché"))
    return tmp_path / "caché"


def test_an_entry_is_keyed_by_all_of_its_key():
    assert cached_outputs(["a", "1"], lambda: [b"first", b"\n"]) == [b"first", b"\n"]
    assert cached_outputs(["a", "1"], lambda: [b"second"]) == [b"first", b"\n"]
    assert cached_outputs(["b", "1"], lambda: [b"source"]) == [b"source"]
    assert cached_outputs(["a", "2"], lambda: [b"key"]) == [b"key"]


@pytest.mark.parametrize(
    ("source", "built"), [("#include <math.h>", b"first"), ('#include "own.h"', b"second")]
)
def test_a_plugins_own_compiler_runs_again_for_the_users_headers(source, built):
    cached_build(source, [], lambda: [b"first"])
    assert cached_build(source, [], lambda: [b"second"]) == [built]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"!"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cached_outputs(["a"], lambda: [b"first"])
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached_outputs(["a"], lambda: [b"second"]) == [b"second"]
    assert cached_outputs(["a"], lambda: [b"third"]) == [b"second"]


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    folder.write_text("a file")
    assert cached_outputs(["a"], lambda: [b"built"]) == [b"built"]


@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o770])
def test_a_folder_that_others_can_write_is_not_loaded_from(folder, mode):
    cached_outputs(["a"], lambda: [b"planted"])
    folder.chmod(mode)
    with pytest.warns(UserWarning, match="other users can write"):
        assert cached_outputs(["a"], lambda: [b"built"]) == [b"built"]


def test_an_entry_that_others_can_write_is_rebuilt(folder):
    cached_outputs(["a"], lambda: [b"planted"])
    next(folder.iterdir()).chmod(0o666)
    assert cached_outputs(["a"], lambda: [b"built"]) == [b"built"]
    assert cached_outputs(["a"], lambda: [b"again"]) == [b"built"]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("INFINIRT_CACHE_DIR", " ~/kernels ")
    cached_outputs(["a"], lambda: [b"built"])
    assert len(list((tmp_path / "kernels").iterdir())) == 1


def test_processes_share_the_cache(folder):
    script = f"print(len(rt.device('cpu').compile({AXPY_SOURCE!r}).image))"
    with ThreadPoolExecutor(3) as threads:
        sizes = set(threads.map(run_script, [script] * 3))
    written = {entry: entry.stat().st_mtime_ns for entry in folder.iterdir()}
    assert written and sizes == {run_script(script)}
    assert {entry: entry.stat().st_mtime_ns for entry in folder.iterdir()} == written


def test_the_cache_keeps_to_its_size_and_drops_the_oldest_first(folder, monkeypatch):
    folder.mkdir(0o700)
    monkeypatch.setenv("INFINIRT_CACHE_MIB", " 1 ")
    (folder / "notes.txt").write_text("another program's")
    write_entry(["verdict"], [b"passed"], is_precious=True)
    for number in range(100):
        write_entry([str(number)], [bytes(50_000)])
        assert sum(each.stat().st_size for each in folder.iterdir()) <= 1 << 20
    assert read_entry(["0"]) is None and read_entry(["99"]) and read_entry(["verdict"])
    assert (folder / "notes.txt").exists()
