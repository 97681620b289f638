"""Builds the program that rtc_front.c left in a folder as a library for the host, and lowers its names."""

import os
import re
import subprocess
import sys

os.chdir(sys.argv[1])


def read(name):
    with open(name) as file:
        return file.read()


source, names = read("source").replace("#include <infinirt_hip.h>", ""), read("names").splitlines()
flags = [
    flag for flag in read("flags").splitlines() if re.match("-[DI]", flag) and "backends/rtc" not in flag
]
plain = re.findall(r'extern "C" __global__ void (?:__launch_bounds__\(\w+\) )?(\w+)', source)
kernels = [*(f"&{name}" for name in plain), *(name for name in names if "infinirt::" not in name)]
if shown := re.search(r'#line 1 "(\w+\.cu)"\n(.*)', source, re.S):  # Messages quote lines from the file.
    with open(shown[1], "w") as file:
        file.write(shown[2])
with open("program.cpp", "w") as file:
    file.write(f'#include "{os.path.dirname(__file__)}/host_cuda.h"\n{source}\n')
    file.write(f"HostKernel host_kernels[] = {{{''.join(f'entry({each}), ' for each in kernels)} {{}}}};\n")
    file.writelines(f"void* lowered{place} = (void*){name};\n" for place, name in enumerate(names))
command = ["c++", "-std=c++17", "-w", "-fPIC", "-shared", "-Wl,-Bsymbolic", "-save-temps", *flags]
if subprocess.run([*command, "program.cpp", "-o", "image.so"]).returncode:
    sys.exit(1)
(assembly,) = (name for name in os.listdir() if name.endswith(".s"))
with open("symbols", "w") as file:
    file.write("\n".join(re.findall(r"^lowered\d+:\s+\.\w+\s+(\S+)", read(assembly), re.M)))
