"""Random control flow around barriers and collectives, written both as CUDA C and as Python generators.

The Python runs a generator for each thread and knows only PTX's rule: a thread waits until all that it names
have come or ended. It never sees PTX, so it shares nothing with the compiler.

A `scope` is a number of neighbouring threads that take the same path. Each scope has a random sequence of its
own for tests, and code may only synchronise as many threads as its scope has.
"""

import random
from textwrap import indent
from typing import NamedTuple

THREADS = 64
SCOPES = (1, 8, 32, THREADS)
WORD = 2**32

PRELUDE = """
__shared__ unsigned slots[64], results[64];
struct Thread {
    unsigned t, v, of1, of8, of32, of64;
    __device__ Thread(unsigned value, unsigned seed)
        : t(threadIdx.x), v(value), of1(seed + t * 2654435761u), of8(seed + t / 8 * 2654435761u),
          of32(seed + t / 32 * 2654435761u), of64(seed) {}
    __device__ unsigned draw(int scope) {
        unsigned& state = scope == 1 ? of1 : scope == 8 ? of8 : scope == 32 ? of32 : of64;
        return (state = state * 1664525u + 1013904223u) >> 30;
    }
    __device__ void mix(unsigned number) { v = v * 33 ^ number; }
    __device__ unsigned group(int scope) { return scope == 8 ? 255u << (t & 24) : ~0u; }
    __device__ void shuffle(int scope, int flip) { mix(__shfl_xor_sync(group(scope), v, flip)); }
    __device__ void ballot(int scope) { mix(__ballot_sync(group(scope), v & 16)); }
    __device__ void count() { mix(__syncthreads_count(v & 16)); }
    __device__ void wait(int scope) { if (scope == 64) __syncthreads(); else __syncwarp(group(scope)); }
    __device__ void exchange(int scope, int flip) { slots[t] = v; wait(scope); mix(slots[t ^ flip]); wait(scope); }
    __device__ void exchange_before_work(int flip) {
        results[t] = v;
        __syncthreads();
        mix(results[t ^ flip]);
        _Pragma("unroll 1") do mix(1); while (draw(1) == 0);
    }
};
"""


class Thread:
    """A method that waits yields its kind, the threads that it names and a value. It gets all their values."""

    def __init__(self, t, slots, results, value, seed):
        self.t, self.slots, self.results, self.v = t, slots, results, value
        self.states = {scope: (seed + t // scope * 2654435761) % WORD for scope in SCOPES}

    def draw(self, scope):
        self.states[scope] = (self.states[scope] * 1664525 + 1013904223) % WORD
        return self.states[scope] >> 30

    def mix(self, number):
        self.v = self.v * 33 % WORD ^ number

    def group(self, scope):
        return range(self.t - self.t % scope, self.t - self.t % scope + scope)

    def shuffle(self, scope, flip):
        values = yield "shuffle", self.group(scope), self.v
        self.mix(values.get(self.t ^ flip, 0))

    def ballot(self, scope):
        values = yield "ballot", self.group(scope), self.v & 16
        self.mix(sum(1 << t % 32 for t, value in values.items() if value))

    def count(self):
        values = yield "count", self.group(THREADS), self.v & 16
        self.mix(sum(map(bool, values.values())))

    def wait(self, scope):
        yield "wait", self.group(scope), None

    def exchange(self, scope, flip):
        self.slots[self.t] = self.v
        yield from self.wait(scope)
        self.mix(self.slots[self.t ^ flip])
        yield from self.wait(scope)

    def exchange_before_work(self, flip):
        """The work stands for the second barrier, as it does on a GPU."""
        self.results[self.t] = self.v
        yield from self.wait(THREADS)
        self.mix(self.results[self.t ^ flip])
        yield from self.wait(THREADS)
        for _ in do_while(lambda: self.draw(1) == 0):
            self.mix(1)


class GotoError(Exception):
    """A jump out of loops."""


def do_while(test):
    yield
    while test():
        yield


class Code(NamedTuple):
    c: str
    python: str


def join(*parts):
    return Code(" ".join(each.c for each in parts), "\n".join(each.python for each in parts))


def nest(head, body, tail=""):
    return Code(f"{head.c} {{ {body.c} }} {tail}", f"{head.python}:\n{indent(body.python, ' ')}")


def both(text):
    return Code(f"{text};", text)


def waiting(call):
    return Code(f"s.{call};", f"yield from s.{call}")


def when(test, body):
    return nest(Code(f"if ({test})", f"if {test}"), body)


ELSE, ROLLED = Code("else", "else"), '_Pragma("unroll 1")'


class Program:
    """`source` defines the kernel `name`, which takes an output and a seed."""

    def __init__(self, seed):
        self._rng, self.name, self._count = random.Random(seed), f"k{seed}", 0
        self._functions, self._may_end = [], True
        depth = 2 if seed % 16 == 0 else 1  # Most are small, since compiling takes most of the time.
        body = self._compound(THREADS, depth, [])
        if self._rng.random() < 0.2 or "yield" not in body.python:
            body = join(body, self._collective(self._rng.choice(SCOPES[1:])))
        self.source = f"""{" ".join(each.c for each in self._functions)}
        __global__ void {self.name}(unsigned* out, unsigned seed) {{
            Thread s(threadIdx.x, seed);
            slots[s.t] = results[s.t] = 0;
            {body.c}
            out[s.t] = s.v;
        }}"""
        kernel = f"def kernel(s, out):\n{indent(body.python, ' ')}\n out[s.t] = s.v"
        self._python = "\n".join([*(each.python for each in self._functions), kernel])

    def expected(self, seed):
        names = {"Thread": Thread, "GotoError": GotoError, "do_while": do_while}
        exec(self._python, names)
        out, slots, results = ([0] * THREADS for _ in range(3))
        run([names["kernel"](Thread(t, slots, results, t, seed), out) for t in range(THREADS)])
        return out

    def _fresh(self, stem):
        self._count += 1
        return f"{stem}_{self.name}_{self._count}"

    def _within(self, scope):
        return self._rng.choice([scope, *(each for each in SCOPES if each <= scope)])

    def _test(self, scope):
        return f"s.draw({scope}) {self._rng.choice(['== 0', '< 2'])}"

    def _mix(self):
        return both(f"s.mix({self._rng.randrange(1000)})")

    def _collective(self, scope):
        scope = self._rng.choice([scope, *(each for each in SCOPES[1:] if each <= scope)])
        if scope == 1:
            return self._mix()
        flip = self._rng.randrange(1, scope)
        if scope == THREADS:
            calls = [f"exchange({scope}, {flip})", f"exchange_before_work({flip})", "count()"]
        else:
            calls = [f"exchange({scope}, {flip})", f"shuffle({scope}, {flip})", f"ballot({scope})"]
        return waiting(self._rng.choice(calls))

    def _block(self, scope, depth, jumps):
        """`jumps` are the statements that leave it, each with the scope that must take it together."""
        parts = [self._compound(scope, depth, jumps)] if depth else []
        if not depth and self._rng.random() < 0.2:
            test = self._test(1)
            parts.append(
                nest(
                    Code(f"{ROLLED} do", f"for _ in do_while(lambda: {test})"),
                    self._mix(),
                    f"while ({test});",
                )
            )
        if not depth or self._rng.random() < 0.6:
            parts.append(self._collective(scope))
        usable = [jump for jump, needed in jumps if needed == scope]
        if usable and self._rng.random() < 0.5:
            parts.append(when(self._test(scope), self._rng.choice(usable)))
        if self._may_end and self._rng.random() < 0.04:
            parts.append(when("s.v % 8 == 0", join(both("out[s.t] = s.v"), both("return"))))
        if self._rng.random() < 0.5:
            self._rng.shuffle(parts)
        return join(*parts)

    def _compound(self, scope, depth, jumps):
        forms = [self._loop] * 4 + [self._retrying_loop] * 2 + [self._tangle, self._branch, self._switch]
        forms += [self._recursion] * self._may_end + [self._two_arms] * (scope > 1)
        return self._rng.choice(forms)(scope, depth - 1, jumps)

    def _branch(self, scope, depth, jumps):
        scope = self._within(scope)
        taken = when(self._test(scope), self._block(scope, depth, jumps))
        return join(taken, nest(ELSE, self._block(scope, 0, jumps))) if self._rng.random() < 0.5 else taken

    def _two_arms(self, scope, depth, jumps):
        """Threads may meet at different copies of `__syncwarp`."""
        scope = min(scope, 32)
        arms = [
            join(self._mix(), waiting(f"exchange({scope}, {self._rng.randrange(1, scope)})"), self._mix())
            for _ in range(2)
        ]
        return join(when(self._test(1), arms[0]), nest(ELSE, arms[1]))

    def _switch(self, scope, depth, jumps):
        scope, chosen = self._within(scope), self._fresh("chosen")
        jumps = [each for each in jumps if each[0].python != "break"]
        c, python, falling = [], [f"{chosen} = s.draw({scope})"], []
        for number in self._rng.sample(range(4), 3):
            body = self._mix() if len(c) == 1 else self._block(scope, 0 if c else depth, jumps)
            falling.append(number)
            python.append(when(f"{chosen} in {falling}", body).python)
            falls_through = self._rng.random() < 0.3
            c.append(f"case {number}: {{ {body.c} }} {'' if falls_through else 'break;'}")
            falling = falling if falls_through else []
        return Code(f"switch (s.draw({scope})) {{ {' '.join(c)} }}", "\n".join(python))

    def _loop(self, scope, depth, jumps):
        scope, index, label = self._within(scope), self._fresh("i"), self._fresh("after")
        goto = Code(f"goto {label};", f"raise GotoError('{label}')")
        own = [(each, scope) for each in (both("break"), both("continue"), goto)]
        outer = [each for each in jumps if each[0].c.startswith("goto")]
        body, test = self._block(scope, depth, own + outer), self._test(scope)
        bound = self._rng.choice(["3", f"s.draw({scope})"])
        counted = f"for (int {index} = {bound}; {index} > 0; --{index})"
        loop = self._rng.choice(
            [
                nest(Code(counted, f"for _ in range({bound})"), body),
                nest(Code(f"while ({test})", f"while {test}"), body),
                nest(Code("do", f"for _ in do_while(lambda: {test})"), body, f"while ({test});"),
                nest(Code("for (;;)", "while True"), join(self._mix(), when(test, both("break")), body)),
            ]
        )
        caught = f"except GotoError as goto:\n if goto.args != ('{label}',): raise"
        return Code(f"{ROLLED} {loop.c} {label}:;", f"try:\n{indent(loop.python, ' ')}\n{caught}")

    def _retrying_loop(self, scope, depth, jumps):
        """Threads reach the body equally often, but each in iterations of its own."""
        left = self._fresh("left")
        retry = join(self._mix(), when(self._test(self._within(min(scope, 8))), both("continue")))
        body = join(retry, both(f"{left} -= 1"), self._block(scope, depth, []))
        return nest(Code(f"{ROLLED} for (int {left} = 3; {left};)", f"{left} = 3\nwhile {left}"), body)

    def _tangle(self, scope, depth, jumps):
        """Irreducible flow: threads wander among three labels until they have passed the first twice."""
        left, at, end = self._fresh("left"), self._fresh("at"), self._fresh("end")
        labels, narrow = [self._fresh("label") for _ in range(3)], self._within(min(scope, 8))

        def goto(label):
            return Code(f"goto {label};", f"{at} = '{label}'")

        def fork(first, second):
            return join(when(self._test(narrow), goto(first)), nest(ELSE, goto(second)))

        counted = join(self._block(scope, depth, []), both(f"{left} -= 1"), when(f"{left} == 0", goto(end)))
        bodies = [
            join(counted, nest(ELSE, fork(*self._rng.sample(labels, 2)))),
            join(self._mix(), fork(labels[0], self._rng.choice(labels[1:]))),
            join(self._collective(self._within(narrow)), fork(labels[1], self._rng.choice(labels[::2]))),
        ]
        places, entry = self._rng.sample(list(zip(labels, bodies, strict=True)), 3), fork(*labels[1:])
        c = " ".join(f"{label}: {{ {body.c} }}" for label, body in places)
        python = "\n".join(when(f"{at} == '{label}'", body).python for label, body in places)
        return Code(
            f"{{ int {left} = 2; {entry.c} {c} {end}:; }}",
            f"{left} = 2\n{entry.python}\nwhile {at} != '{end}':\n{indent(python, ' ')}",
        )

    def _recursion(self, scope, depth, jumps):
        """Threads meet in the innermost call, at whatever depth, and those of one depth meet on the way out."""
        name, narrow, self._may_end = self._fresh("descend"), self._within(scope), False
        innermost, after = self._block(scope, depth, []), self._collective(narrow)
        self._may_end = True

        def call(levels, seed):
            return Code(
                f"s.v = {name}(s.v, {seed}, {levels});", f"s.v = yield from {name}(s, {seed}, {levels})"
            )

        deeper = join(call("levels - 1", "seed"), after, both("s.mix(levels)"))
        body = join(when("levels", deeper), nest(ELSE, innermost), both("return s.v"))
        head = Code(
            f"__device__ __noinline__ unsigned {name}(unsigned value, unsigned seed, int levels)",
            f"def {name}(caller, seed, levels)",
        )
        start = Code(
            "Thread s(value, seed);", "s = Thread(caller.t, caller.slots, caller.results, caller.v, seed)"
        )
        self._functions.append(nest(head, join(start, body)))
        return call(f"s.draw({narrow})", f"s.draw({scope})")


def run(threads):
    """Run each thread's generator to its end."""
    live, requests, answers = set(range(THREADS)), {}, dict.fromkeys(range(THREADS))
    while answers:
        for t, answer in answers.items():
            try:
                requests[t] = threads[t].send(answer)
            except StopIteration:
                live.remove(t)
        meetings = {}
        for t, (kind, group, value) in requests.items():
            meetings.setdefault((kind, group), {})[t] = value
        complete = [
            values for (_, group), values in meetings.items() if live.intersection(group) == set(values)
        ]
        answers = {t: values for values in complete for t in values}
        requests = {t: each for t, each in requests.items() if t not in answers}
    assert not live, "the program is in a deadlock"
