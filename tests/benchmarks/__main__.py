"""Runs the benchmarks that this machine can, and prints ours, the best peer, the floor and the ratio."""

import argparse
import json
import traceback
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import infinirt_core as rt

CPU_SUITES = ["cpu", "startup", "operations"]
GPU_SUITES = ["calls", "replay", "serving", "emulated", "transfers", "decode"]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(CPU_SUITES + GPU_SUITES)}")
    parser.add_argument("--except", dest="left_out", nargs="+", default=[], metavar="SUITE")
    parser.add_argument("--json", type=Path, help="write the results here too, after each suite")
    options = parser.parse_args()
    device = rt.device()
    report, failed = {"device": device.name, "results": []}, False
    possible = CPU_SUITES + GPU_SUITES * (device.type == "nvidia")
    for suite in options.suites or [suite for suite in possible if suite not in options.left_out]:
        print(f"\n{suite} ({device.name})", flush=True)
        try:
            for result in import_module(f"tests.benchmarks.{suite}").run():
                print(result, flush=True)
                derived = {"best_peer": result.best_peer, "ratio": result.ratio, "missed": result.missed}
                report["results"].append({"suite": suite, **asdict(result), **derived})
        except Exception:
            traceback.print_exc()
            failed = True
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
