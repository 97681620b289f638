"""Capture a while loop, a launch parameter and an eager segment in one graph."""

import infinirt_core as rt

SOURCE = """
extern "C" __global__ void collatz(long long* n, int* steps, bool* goes_on) {
    *n = *n % 2 ? 3 * *n + 1 : *n / 2;
    ++*steps;
    *goes_on = *n != 1;
}"""

device = rt.device(require="compile")
collatz, stream = device.compile(SOURCE).kernel("collatz", rt.InOut, rt.InOut, rt.Out), device.stream()
found: list[int] = []

with stream.capture() as graph:
    n, steps, goes_on = device.empty((), "int64"), device.zeros((), "int32"), device.asarray(True)
    stream.copy(n, rt.Param("start"))
    stream.run_while(goes_on, lambda body: body.launch(collatz, 1, 1, n, steps, goes_on))
    stream.eager(lambda _: found.append(int(steps.numpy())))
for start in (6, 27):
    graph.launch(stream, start=device.asarray(start, "int64"))

assert found == [8, 111]
print(found)
