"""Run this Python over a stand-in NVIDIA driver, as in `python -m tests.vendors.standins.nvidia -- x.py`."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.vendors.standins.nvidia import MACHINES, build

parser = argparse.ArgumentParser(description=__doc__, usage="%(prog)s [options] -- PYTHON'S ARGUMENTS")
parser.add_argument("--machine", choices=MACHINES, default=next(iter(MACHINES)))
parser.add_argument("--pytorch", action="store_true", help="also stand in for libcudart and cuBLAS")
parser.add_argument("arguments", nargs="+", help="what Python is given")
options = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    env = os.environ | build(options.machine, Path(folder), options.pytorch)
    status = subprocess.run([sys.executable, *options.arguments], env=env).returncode
sys.exit(f"Python was ended by {signal.Signals(-status).name}" if status < 0 else status)
