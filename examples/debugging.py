"""Find a race with checking mode, then trace the fixed program to the file named on the command line."""

import sys

import infinirt_core as rt

device = rt.device()
producer, consumer = device.stream(name="producer"), device.stream(name="consumer")
shared, result = device.zeros(1 << 20, "uint8"), device.zeros(1 << 20, "uint8")


def step(ordered: bool) -> None:
    producer.fill(shared, 7)
    if ordered:
        consumer.wait(producer.record())
    consumer.copy(result, shared)


try:
    with rt.checking():
        step(ordered=False)
except rt.CheckError as finding:
    print(finding)

path = sys.argv[1] if len(sys.argv) > 1 else "trace.json"
with rt.checking(), rt.trace(path), rt.label("step"):
    device.synchronize()
    step(ordered=True)
assert (result.numpy() == 7).all()
print(f"open {path} in Perfetto")
