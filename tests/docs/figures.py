"""Writes the manual's figures and chart from the benchmarks' JSON: `python -m tests.docs.figures CPU.json GPU.json ...`.

Of two results with one name, the later counts.
"""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from tests.docs.pages import table, with_section
from tests.support import ROOT

# The chart's groups, each with its colour and its bars.
HEADLINES = {
    ("Best cases", "#2b6cb0"): {
        "copies-small": "Replay of 256 small copies",
        "1024 MiB up, copy": "Upload of a 1 GiB NumPy array",
        "512 tiny kernels in 1 chain(s)": "Replay of 512 kernels on the CPU, against Warp",
        "Qwen3-0.6B decode, batch 8: step": "Compiled Qwen3 step at batch 8, against Inductor",
        "chains-small": "Replay of 512 small kernels in 16 chains",
    },
    ("Typical cases", "#c05621"): {
        "geometric mean, all cores": "CUDA kernels on the CPU, mean of 12, against PoCL",
        "BERT-base: step": "Compiled BERT-base, against Inductor",
        "models: replay, geometric mean of 7": "Replay of an eager PyTorch model, mean of 7",
        "serial": "Replay of 512 kernels in one chain",
        "random graphs, median of 50": "Replay of a random graph, median of 50",
        "large kernels": "Replay of kernels that fill the GPU",
    },
}
SITUATIONS = {
    "": "Alone",
    ", with a second thread": "With a second thread",
    ", after stream.handle": "After `handle`",
}
DEVICES, SIZES = {"nvidia": "GPU", "cpu": "CPU"}, ("4 KiB", "4 MiB", "40 MiB")
TRANSFERS = ["up, asarray", "up, copy", "up, memcpy", "down, numpy()", "down, copy", "down, memcpy"]


def number(value):
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def ratio(result):
    """In bold if the peer is faster."""
    if result is None or result["ratio"] is None:
        return ""
    text = f"{result['ratio']:.{1 if result['ratio'] >= 10 else 2}f}"
    return f"**{text}**" if float(text) < 1 else text


def against(result):
    peer = result["best_peer"]
    return f"{peer} {number(result['peers'][peer])}" if peer else ""


def beside(result):
    return ", ".join(f"{name} {number(time)}" for name, time in result["others"].items())


def listed(results):
    """Times, against any peers, and then the figures in other units."""
    timed = [
        [name, number(each["ours"]), against(each), ratio(each), beside(each)]
        for name, each in results.items()
        if each["unit"] == "µs"
    ]
    others = [
        [name, f"{number(each['ours'])} {each['unit']}".strip(), beside(each)]
        for name, each in results.items()
        if each["unit"] != "µs"
    ]
    tables = []
    for heading, rows in (
        (["", "Ours, µs", "Against", "Ratio", "Also"], timed),
        (["", "Ours", "Also"], others),
    ):
        columns = len(heading) - (not any(row[-1] for row in rows))
        if rows:
            tables.append(table(heading[:columns], [row[:columns] for row in rows]))
    return "\n\n".join(tables)


def calls(results):
    def row(call):
        alone = results[f"{call}, objects"]
        ratios = [
            " / ".join(ratio(results[f"{call}, {way}{situation}"]) for way in ("objects", "flat"))
            for situation in SITUATIONS
        ]
        floor = number(alone["floor"]) if alone["floor"] else ""
        return [call, number(alone["ours"]), floor, against(alone), *ratios]

    names = [name.removesuffix(", objects") for name in results if name.endswith(", objects")]
    return table(["", "Ours, µs", "C loop", "Against", *SITUATIONS.values()], map(row, names))


def capture(results):
    raced = [name.split(", ") for name, result in results.items() if result["peers"]]
    shapes, sizes, ways = (list(dict.fromkeys(column)) for column in zip(*raced, strict=True))

    def cell(shape, size):
        both = [results[f"{shape}, {size}, {way}"] for way in ways]
        return f"{' / '.join(map(ratio, both))} ({number(both[0]['peers']['CuPy'])} µs)"

    ratios = table(["", *shapes], [[size, *(cell(shape, size) for shape in shapes)] for size in sizes])
    return f"{ratios}\n\n{listed({name: each for name, each in results.items() if not each['peers']})}"


def transfers(results):
    sizes = dict.fromkeys(name.removesuffix(" up, copy") for name in results if name.endswith(" up, copy"))

    def row(size):
        rates = [number(results[f"{size} {way}, copy"]["others"]["GB/s"]) for way in ("up", "down")]
        return [size, *(ratio(results.get(f"{size} {way}")) for way in TRANSFERS), " / ".join(rates)]

    return table(["", *TRANSFERS, "GB/s, up / down"], map(row, sizes))


def operations(results):
    def ratios(name):
        return " / ".join(filter(None, (ratio(results.get(name + way)) for way in ("", ", flat"))))

    def timed(name):
        return [number(results[name]["ours"]), ratios(name)] if name in results else ["", ""]

    names = dict.fromkeys(name.partition(" ")[2] for name in results if not name.endswith(", flat"))
    sized = dict.fromkeys(name.rpartition(", ")[0] for name in names if name.endswith(SIZES))
    by_size = table(
        ["", *(f"{label}, {size}" for label in DEVICES.values() for size in SIZES)],
        [
            [name, *(ratios(f"{device} {name}, {size}") for device in DEVICES for size in SIZES)]
            for name in sized
        ],
    )
    rows = [
        [name, *timed(f"nvidia {name}"), *timed(f"cpu {name}")] for name in names if not name.endswith(SIZES)
    ]
    return f"{by_size}\n\n{table(['', 'GPU, µs', 'Ratio', 'CPU, µs', 'Ratio'], rows)}"


def overall(results, suite):
    """The suite's own summary."""
    rows = [
        [name.partition(": ")[2], ratio(each)]
        for name, each in results.items()
        if name.startswith(f"{suite}: ")
    ]
    return table(["", "Ratio"], rows)


def models(results):
    def row(name):
        def memory(kind):
            result = results[f"{name}: {kind}"]
            return f"{result['ours']:.0f} / {min(result['peers'].values()):.0f}"

        replay, calls = results[f"{name}: replay"], results[f"{name}: first two calls"]
        costs = "{first:.1f} / {second:.1f}".format(**calls["others"])
        return [
            name,
            number(replay["ours"]),
            ratio(replay),
            memory("memory"),
            memory("memory at batch 64"),
            costs,
        ]

    names = sorted(name.removesuffix(": replay") for name in results if name.endswith(": replay"))
    heading = ["", "Replay, µs", "Ratio", "MiB, ours / PyTorch's", "At batch 64", "First / second call"]
    return f"{overall(results, 'models')}\n\n{table(heading, map(row, names))}"


def compiled(results):
    def row(name):
        def pair(kind):
            result = results[f"{name}: {kind}"]
            return f"{number(result['ours'])} / {number(min(result['peers'].values()))}"

        step = results[f"{name}: step"]
        ratios = [
            ratio(results.get(f"{name}: {kind}")) for kind in ("step", "backend alone", "graphed Inductor")
        ]
        return [name, number(step["ours"]), against(step), *ratios, pair("compiling"), pair("error")]

    names = [name.removesuffix(": step") for name in results if name.endswith(": step")]
    heading = [
        "",
        "Ours, µs",
        "Best peer",
        "Ratio",
        "Backend alone",
        "Graphed Inductor",
        "Compiling, s",
        "Error, %",
    ]
    return f"{overall(results, 'compiled')}\n\n{table(heading, map(row, names))}"


def generate(results):
    rows = [
        [name, f"{number(each['ours'])} {each['unit']}", against(each), ratio(each)]
        for name, each in results.items()
    ]
    return table(["", "Ours", "Against", "Ratio"], rows)


def jobs(results):
    def row(name):
        result = results[name]
        warm_up = " / ".join(f"{each / 1000:.1f}" for each in result["others"].values())
        return [name, number(result["ours"]), ratio(result), ratio(results.get(f"{name}: by hand")), warm_up]

    heading = ["", "A request, ms", "Ratio", "Against a graph by hand", "Warm-up, ours / plain, s"]
    return (
        f"{overall(results, 'jobs')}\n\n{table(heading, [row(name) for name in results if ':' not in name])}"
    )


def training(results):
    def row(name):
        def memory(kind):
            result = results.get(f"{name}: {kind}, memory")
            return f"{result['ours']:,.0f} / {min(result['peers'].values()):,.0f}" if result else ""

        ratios = [ratio(results.get(f"{name}: {kind}")) for kind in kinds]
        return [name, number(results[f"{name}: step"]["ours"]), *ratios, memory("step"), memory("large step")]

    kinds = "step", "large step", "default optimiser", "module", "backend"
    heading = [
        "",
        "Step, µs",
        *(each.capitalize() for each in kinds),
        "Peak MiB, ours / PyTorch's",
        "At the large step",
    ]
    names = [name.removesuffix(": step") for name in results if name.endswith(": step")]
    return f"{overall(results, 'training')}\n\n{table(heading, map(row, names))}"


def cpu_kernels(results):
    def row(name):
        both = [results[f"{name}, {cores}"] for cores in ("one core", "all cores")]
        return [name, *(cell for each in both for cell in (number(each["ours"]), ratio(each)))]

    names = [name.removesuffix(", one core") for name in results if name.endswith(", one core")]
    ratios = table(["", "One core, µs", "Ratio", "Both cores, µs", "Ratio"], map(row, names))
    return f"{ratios}\n\n{listed({name: each for name, each in results.items() if not each['peers']})}"


def draw(results, path):
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "infinirt", "font.size": 10}):
        figure = Figure((8, 4.2), layout="constrained")
        axes = figure.subplots()
        for (group, colour), labels in HEADLINES.items():
            bars = sorted(((results[name]["ratio"], label) for name, label in labels.items()), reverse=True)
            ratios, names = zip(*bars, strict=True)
            axes.bar_label(axes.barh(names, ratios, color=colour, label=group), fmt="%.2fx", padding=3)
        axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
        axes.invert_yaxis()
        axes.legend(loc="lower right", frameon=False)
        axes.set_xlabel("Times as fast as the best peer")
        axes.margins(x=0.13)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


def main(reports):
    results = {
        each["name"]: each for path in reports for each in json.loads(Path(path).read_text())["results"]
    }
    page = ROOT / "docs/performance.md"
    text = page.read_text()
    for suites, layout in {
        "jobs": jobs,
        "training": training,
        "generate": generate,
        "compiled": compiled,
        "models": models,
        "decode cpu-decode": listed,
        "replay": listed,
        "cpu-kernels": cpu_kernels,
        "capture": capture,
        "growth": listed,
        "calls": calls,
        "serving emulated": listed,
        "inside": listed,
        "triton": listed,
        "transfers": transfers,
        "startup cpu": listed,
        "operations": operations,
    }.items():
        chosen = {name: result for name, result in results.items() if result["suite"] in suites.split()}
        text = with_section(text, suites, layout(chosen))
    page.write_text(text)
    draw(results, ROOT / "docs/speedups.svg")


if __name__ == "__main__":
    main(sys.argv[1:])
