"""Runs the manual's shell blocks as a reader would: in order, in a new environment and a fresh copy of the tree."""

import os
import subprocess
import tempfile
import venv
from pathlib import Path

from tests.docs.pages import PAGES, blocks, file_added_to
from tests.support import ROOT

ONE_HOST = {"HOSTS": "1", "HOST_NUMBER": "0", "HEAD": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def follow(work):
    clone, run_by_ci = work / "clone", (ROOT / ".ci/run").read_text()
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    venv.create(work / "env", with_pip=True)
    env = {**os.environ, **ONE_HOST, "INFINIRT_CACHE_DIR": str(work / "cache")}
    env["PATH"] = f"{work}/env/bin:{env['PATH']}"
    for language, code in (block for page in PAGES for block in blocks(page)):
        if name := file_added_to(code):
            with (clone / name).open("a") as file:
                file.write(f"\n\n{code}")
        for line in code.splitlines() if language == "sh" else ():
            if line.partition(" #")[0].strip() not in run_by_ci:
                print(f"$ {line}", flush=True)
                # `./run` has its own environment, which this checkout has set up already.
                subprocess.run(
                    line, shell=True, check=True, env=env, cwd=ROOT if line.startswith("./run") else clone
                )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        follow(Path(folder))
