"""Runs the benchmarks that this machine can, and prints ours, the best peer, the floor and the ratio.

Each workload has a process of its own, since one can leave the driver slower for the next.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from tests.benchmarks.harness import Result, alone

CPU_SUITES = ["cpu", "cpu-kernels", "cpu-decode", "growth", "startup", "operations", "inside", "triton"]
GPU_SUITES = [
    "calls",
    "capture",
    "replay",
    "serving",
    "emulated",
    "transfers",
    "decode",
    "models",
    "compiled",
    "jobs",
    "generate",
    "training",
]
MARK = "result "


def module_of(suite):
    return import_module(f"tests.benchmarks.{suite.replace('-', '_')}")


def measure(suite, name):
    """In the workload's own process. Some take the lock themselves, after their peers have compiled."""
    workload = module_of(suite).WORKLOADS[name]
    with alone(suite not in ("decode", "models", "compiled", "generate", "jobs", "training")):
        for result in workload():
            print(MARK + json.dumps(asdict(result)), flush=True)


def in_a_process(suite, name):
    command = [sys.executable, "-m", "tests.benchmarks", "--measure", f"{suite}:{name}"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    lines = done.stdout.splitlines()
    print(*(f"{line}\n" for line in lines if not line.startswith(MARK)), sep="", end="")
    return [
        Result(**json.loads(line.removeprefix(MARK))) for line in lines if line.startswith(MARK)
    ], done.returncode


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"SUITE or SUITE:WORKLOAD, of {', '.join(CPU_SUITES + GPU_SUITES)}"
    )
    parser.add_argument("--except", dest="left_out", nargs="+", default=[], metavar="SUITE")
    parser.add_argument("--json", type=Path, help="write the results here too, after each workload")
    # With cores to spare, the next processes import and compile their peers while one measures.
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--jobs", type=int, default=3 if cores >= 8 else 1, help="processes at a time")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure.split(":"))
    import infinirt_core as rt

    names = {plugin.name: plugin.reason for plugin in rt.plugins() if plugin.status == "ready"}
    possible = [
        each for each in CPU_SUITES + GPU_SUITES * ("nvidia" in names) if each not in options.left_out
    ]
    chosen = [each.partition(":") for each in options.suites or possible]
    jobs = [
        (suite, name)
        for suite, _, only in chosen
        for name in ([only] if only else module_of(suite).WORKLOADS)
        if "nvidia" in names or not name.startswith("nvidia")
    ]
    report, failed = {"device": names.get("nvidia", names["cpu"]), "results": []}, False
    print(report["device"])
    by_suite = {}

    def publish(suite, results):
        for result in results:
            print(result, flush=True)
            derived = {"best_peer": result.best_peer, "ratio": result.ratio, "missed": result.missed}
            report["results"].append({"suite": suite, **asdict(result), **derived})
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")

    with ThreadPoolExecutor(options.jobs) as threads:
        for (suite, _), (results, status) in zip(
            jobs, threads.map(lambda job: in_a_process(*job), jobs), strict=True
        ):
            failed |= status != 0
            by_suite.setdefault(suite, []).extend(results)
            publish(suite, results)
    for suite, results in by_suite.items():
        if summary := getattr(module_of(suite), "summary", None):
            publish(suite, summary(results))
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
