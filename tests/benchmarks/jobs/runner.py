"""Runs each job's contenders in processes of their own, compares their results, and times them in turn."""

import gc
import multiprocessing
import os
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from importlib import import_module
from importlib.util import find_spec
from time import perf_counter

import numpy as np

from tests.benchmarks.harness import OURS, Result, alone, beside_others, forking
from tests.benchmarks.jobs.job import JOBS, Environment

MODULES = (
    "generation",
    "text",
    "models",
    "simulations",
    "training",
    "public_pytorch",
    "public_pipelines",
    "public_cupy",
)
PLAIN, BY_HAND = "plain", "torch.cuda.graph"
ROUNDS, MOST_WARM_UPS, EMULATED_REQUESTS = 4, 20, 16
# transformers chooses other kernels when it sees a capture.
BY_HAND_TOLERANCE = 0.05
SETTINGS = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # PyTorch's usual check starts CUDA, which a fork cannot inherit.
    "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error", "DIFFUSERS_VERBOSITY": "error",
}  # fmt: skip


class Failure(Exception):
    pass


def arrays_in(value):
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [each for item in value for each in arrays_in(item)]
    if hasattr(value, "cpu"):
        return [(value.float() if value.is_floating_point() and value.itemsize < 4 else value).cpu().numpy()]
    return [] if value is None else [value.get() if hasattr(value, "get") else np.asarray(value)]


def seed_and_wait(job, is_emulated):
    """Seeds the job's library, and gives its way to wait for the device."""
    np.random.seed(0)
    if job.is_cupy:
        import cupy

        cupy.random.seed(0)
        return cupy.cuda.runtime.deviceSynchronize
    import torch

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    return torch.cpu.synchronize if is_emulated else torch.cuda.synchronize


def wrapper_for(contender, is_emulated, wrapped):
    if contender == PLAIN:
        return lambda function: function
    if contender == BY_HAND:
        return import_module("tests.benchmarks.jobs.by_hand").by_hand
    import infinirt_core as rt

    if is_emulated:
        import_module("tests.pytorch.emulation").install()

    def graphed(function):
        wrapped.append(rt.graphed(function))
        return wrapped[-1]

    return graphed


def work(job, contender, is_emulated, pipe):
    """In the contender's process. It is sent a number of requests, and answers with seconds, results and stats."""
    warnings.simplefilter("ignore")
    try:
        wrapper = wrapper_for(contender, is_emulated, wrapped := [])
        # A plain copy of the program starts the libraries, which takes every contender as long.
        seed_and_wait(job, is_emulated)
        serve, request = job.build(Environment(lambda function: function, is_emulated))
        serve(*request())
        wait = seed_and_wait(job, is_emulated)
        serve, request = job.build(Environment(wrapper, is_emulated))
        gc.collect()
        while True:
            requests = [request() for _ in range(pipe.recv())]
            wait()
            start = perf_counter()
            results = [serve(*each) for each in requests]
            wait()
            seconds = perf_counter() - start
            pipe.send((seconds, [arrays_in(each) for each in results], [each.stats() for each in wrapped]))
    except Exception as error:
        if contender != BY_HAND:
            traceback.print_exc()
        pipe.send(Failure(" ".join(f"{contender}: {type(error).__name__}: {error}".split())[:300]))


class Worker:
    def __init__(self, context, job, contender, is_emulated):
        self.contender, self.seconds, self.stats = contender, [], []
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=work, args=(job, contender, is_emulated, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def ask(self, requests):
        with suppress(OSError):  # Its answer tells why it has gone.
            self._pipe.send(requests)

    def answer(self, limit):
        try:
            if not self._pipe.poll(limit):
                raise Failure(f"{self.contender}: no answer in {limit:g} s")
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(5)
            raise Failure(f"{self.contender}: it ended with status {self._process.exitcode}") from None
        if isinstance(answer, Failure):
            raise answer
        seconds, results, stats = answer
        self.seconds.append(seconds)
        self.stats.append(stats)
        return results

    def close(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


def difference(found, expected, tolerance):
    """How one request's results differ, if they do."""
    if [each.shape for each in found] != [each.shape for each in expected]:
        return "the shapes differ"
    for ours, theirs in zip(found, expected, strict=True):
        if not np.array_equal(ours, theirs):
            if theirs.dtype.kind != "f":
                return f"{np.sum(ours != theirs)} of {theirs.size} values differ"
            if not (error := np.abs(ours - theirs).max()) <= tolerance * (largest := np.abs(theirs).max()):
                return f"values up to {largest:.3g} differ by {error:.3g}"
    return None


class Race:
    """One job's contenders. It starts their processes."""

    def __init__(self, job, context, is_emulated, requests, limit):
        self.job, self.is_emulated, self.limit = job, is_emulated, limit
        self.requests = requests or (min(job.requests, EMULATED_REQUESTS) if is_emulated else job.requests)
        contenders = [PLAIN, OURS] + [BY_HAND] * (job.by_hand and not is_emulated)
        self.workers = {each: Worker(context, job, each, is_emulated) for each in contenders}
        self.failure, self.peers_failure = None, None
        for worker in self.workers.values():
            worker.ask(0)

    def close(self):
        for worker in self.workers.values():
            worker.close()

    def drop(self, contender, failure):
        """A graph by hand need not work. Any other failure is the job's."""
        if contender == BY_HAND:
            self.peers_failure = failure
            self.workers.pop(BY_HAND).close()
        else:
            self.failure = self.failure or failure
            self.close()

    def collect(self, order, requests=None):
        """Compares the answers to what has been asked, or to so many new requests, asked of each in turn."""
        answers = {}
        for contender in order:
            if self.failure:
                return None
            try:
                if requests:
                    self.workers[contender].ask(requests)
                answers[contender] = self.workers[contender].answer(self.limit)
            except Failure as failure:
                self.drop(contender, str(failure))
        expected = answers.pop(PLAIN, None)
        for contender, results in () if self.failure else answers.items():
            tolerance = BY_HAND_TOLERANCE if contender == BY_HAND else self.job.tolerance
            differences = (difference(*pair, tolerance) for pair in zip(results, expected, strict=True))
            if how := next(filter(None, differences), None):
                self.drop(contender, f"{contender}: wrong result: {how}")
        return expected

    def warm_up(self):
        """Until a later half of it has no capture, and nearly no call that waits for one."""
        for number in range(2 * MOST_WARM_UPS):
            results = self.collect(list(self.workers), -(-self.requests // 2))
            if self.failure:
                return
            if len(results) > 1 and not any(difference(each, results[0], self.job.tolerance) for each in results):  # fmt: skip
                return self.drop(PLAIN, "all requests have one result, so a stale one would pass")
            counts, _ = counts_between(*self.workers[OURS].stats[-2:])
            if number and not counts["captures"] and counts["waiting"] <= 0.05 * counts["replays"]:
                return

    def results(self):
        self.warm_up()
        count = -(-self.requests // ROUNDS)
        for number in range(ROUNDS):
            self.collect(list(self.workers)[:: -1 if number % 2 else 1], count)
        name = f"{self.job.module}/{self.job.name}"
        if self.failure:
            yield Result(f"{name}: failed", 1, {}, limit=0, unit="", note=self.failure)
            return
        note, replayed = steady_state(self.workers[OURS].stats[-ROUNDS - 1], self.workers[OURS].stats[-1])
        if self.is_emulated:
            yield Result(name, 100 * replayed, {}, unit="% of calls replayed", note=note)
            return
        times = {
            key: 1e3 * sum(each.seconds[-ROUNDS:]) / (ROUNDS * count) for key, each in self.workers.items()
        }
        warm_up = {
            "warm-up": 1e3 * sum(self.workers[OURS].seconds[:-ROUNDS]),
            "plain warm-up": 1e3 * sum(self.workers[PLAIN].seconds[:-ROUNDS]),
        }
        note += f"\n    {self.peers_failure:.150}" if self.peers_failure else ""
        yield Result(name, times[OURS], {PLAIN: times[PLAIN]}, 0.95, others=warm_up, unit="ms", note=note)
        if BY_HAND in times:
            yield Result(f"{name}: by hand", times[OURS], {BY_HAND: times[BY_HAND]}, unit="ms")


def counts_between(before, after):
    """Those of the calls between two lists of stats, and of their reasons."""
    counts, reasons = Counter(), Counter()
    for old, new in zip(before, after, strict=True):
        counts.update(
            {name: getattr(new, name) - getattr(old, name) for name in ("replays", "eager", "captures")}
        )
        reasons += Counter(new.reasons) - Counter(old.reasons)
    counts["waiting"] = sum(count for reason, count in reasons.items() if "its graph waits" in reason)
    return counts, reasons


def steady_state(before, after):
    """A line about those calls, and the share of them that were replays."""
    counts, reasons = counts_between(before, after)
    line = f"{counts['replays']} replays, {counts['eager']} eager, {counts['captures']} captures"
    line += f" after {sum(each.captures for each in before)} in the warm-up"
    for reason, count in reasons.most_common(1):
        line += f"; {count}x {reason.rpartition('site-packages/')[2]}"
    return line, counts["replays"] / max(counts["replays"] + counts["eager"], 1)


def chosen_jobs(names):
    for module in MODULES:
        try:
            import_module(f"{__package__}.{module}")
        except ModuleNotFoundError as error:
            print(f"{module}: skipped, {error}")
    if unknown := set(names) - set(JOBS) - set(MODULES):
        sys.exit(f"There is no job {', '.join(sorted(unknown))}. Choose from: {', '.join([*MODULES, *JOBS])}")
    return [each for each in JOBS.values() if not names or {each.name, each.module} & set(names)]


def reason_to_skip(job, is_emulated):
    """It also imports what the job needs, once for all the processes that are forked from this one."""
    if job.is_cupy and is_emulated:
        return "CuPy needs a GPU"
    if job.is_spawned:
        return next((f"{each} is not installed" for each in job.needs if not find_spec(each)), None)
    try:
        for module in (*job.needs, "torch._dynamo"):
            import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        return str(error).partition("\n")[0]
    return None if is_emulated or sys.modules["torch"].cuda.is_available() else "PyTorch sees no GPU"


def run(names=(), is_emulated=False, requests=None, together=None, limit=90):
    """Yields the results. It exits with an error at the end if a job has failed."""
    os.environ.update(SETTINGS)
    jobs, failed = [], []
    for job in chosen_jobs(names):
        if reason := reason_to_skip(job, is_emulated):
            print(f"{job.module}/{job.name}: skipped, {reason}", flush=True)
        else:
            jobs.append(job)
    gc.collect()  # Otherwise the imports leave a full collection due, in some contender's round.
    forks = forking(not is_emulated and not all(job.is_spawned for job in jobs))
    spawns = multiprocessing.get_context("spawn")
    together = together or max(len(os.sched_getaffinity(0)) // 2, 1)
    for first in range(0, len(jobs), together):
        with ExitStack() as stack:
            races = []
            with beside_others():
                for job in jobs[first : first + together]:
                    races.append(Race(job, spawns if job.is_spawned else forks, is_emulated, requests, limit))
                    stack.callback(races[-1].close)
                for race in races:
                    race.collect(list(race.workers))
            stack.enter_context(alone(not is_emulated))
            for race in races:
                yield from race.results()
                race.close()
            failed += [race.job.name for race in races if race.failure]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")
