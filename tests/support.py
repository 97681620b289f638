"""Helpers that several test files share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_python(*arguments, env=(), path=(), timeout=120):
    """Run Python in a fresh process, with more variables and folders to import from."""
    folders = [*map(str, path), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders), **dict(env)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)


def run_script(source, *arguments, **options):
    """Run a script that must succeed quietly, and return what it printed."""
    done = run_python("-c", "import infinirt_core as rt\n" + textwrap.dedent(source), *arguments, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout.strip()


def install_plugin(
    folder,
    name,
    source,
    distribution=None,
    attribute=None,
    *,
    version=1,
    requires="",
    module=None,
    group="infinirt",
):
    """Lay a plugin out in `folder` as pip would."""
    module = module or f"plugin_{distribution or name}"
    folder.mkdir(exist_ok=True)
    (folder / f"{module}.py").write_text(textwrap.dedent(source))
    record = folder / f"{distribution or name}-{version}.dist-info"
    record.mkdir()
    metadata = f"Metadata-Version: 2.1\nName: {distribution or name}\nVersion: {version}\n"
    (record / "METADATA").write_text(metadata + (f"Requires-Dist: {requires}\n" if requires else ""))
    (record / "entry_points.txt").write_text(
        f"[{group}]\n{name} = {':'.join(filter(None, [module, attribute]))}\n"
    )


def compiled_for(architecture, source):
    """NVRTC's own outputs, with none of our notes."""
    from infinirt_core.backends.rtc.compiler import Source
    from infinirt_core.backends.rtc.nvrtc import find_nvrtc

    return find_nvrtc().for_gpu(architecture).compile(Source(source, "kernel.cu")).outputs
