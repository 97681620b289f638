"""Writes the manual's tables from the benchmarks' JSON: `python -m tests.docs.figures CPU.json GPU.json ...`.

A table changes only if there are results for it, and of two with one name, the later counts. The README's chart is then
drawn from the tables.
"""

import json
import re
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from tests.docs.pages import table, with_section
from tests.support import ROOT

# The chart's groups, each with its colour and its bars. A bar is a table, a row of it, and a label.
HEADLINES = {
    ("Against the unchanged program", "#2b6cb0"): [
        ("jobs", "geometric mean of 50", "Whole programs, mean of 50"),
        ("training", "default optimiser, geometric mean of 10", "A training step, mean of 10"),
    ],
    ("Against the best graph or compiler", "#c05621"): [
        ("generate", "Qwen3-0.6B generate: recurring lengths, backend", "generate, with our backend"),
        ("generate", "Qwen3-0.6B generate: recurring lengths", "generate, with nothing compiled"),
        ("compiled", "geometric mean of 10", "A compiled transformer, mean of 10"),
        ("training", "step, geometric mean of 10", "A fused training step, mean of 10"),
        ("models", "replay, geometric mean of 7", "An eager model, mean of 7"),
        ("replay", "copies-small", "A graph of 256 small copies"),
        ("replay", "chains-small", "A graph of 512 small kernels in 16 chains"),
        ("replay", "random graphs, median of 50", "A random graph, median of 50"),
        ("replay", "large kernels", "A graph of kernels that fill the GPU"),
    ],
}
# The rows that the manual shows, of the suites that time more than a reader would choose by.
SHOWN = {
    "replay": r"(?!torch-copies)",
    "calls": r"(launch|copy|fill|event record|graph launch|allocate and free), objects$",
    "operations": r"nvidia launch, with (views of )?PyTorch's tensors$",
    "serving": r"graphed call, three tensors$|launch with|preparing",
    "capture": r"\w+, (10|1,000|100,000) nodes|first graph.* 100 nodes",
    "transfers": r"(4 KiB|1 MiB|16 MiB|1024 MiB) ",
    "startup": r"import",
}
TRANSFERS = ["up, asarray", "up, copy", "down, numpy()", "down, copy"]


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
        [name.removesuffix(", objects"), number(each["ours"]), against(each), ratio(each), beside(each)]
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


def ratio_in(text, section, name):
    for line in text.partition(f"<!-- {section} -->")[2].partition("<!--")[0].splitlines():
        cells = [cell.strip(" *") for cell in line.split("|")[1:]]
        if "Ratio" in cells:
            column = cells.index("Ratio")
        elif cells[:1] == [name]:
            return float(cells[column])
    raise KeyError(f"the table {section} has no row {name!r}")


def draw(text, path):
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "infinirt", "font.size": 10}):
        figure = Figure((8, 4.2), layout="constrained")
        axes = figure.subplots()
        for (group, colour), bars in HEADLINES.items():
            ratios = [ratio_in(text, section, name) for section, name, _ in bars]
            drawn = axes.barh([label for *_, label in bars], ratios, color=colour, label=group)
            axes.bar_label(drawn, fmt="%.2fx", padding=3)
        axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
        axes.invert_yaxis()
        axes.legend(loc="lower right", frameon=False)
        axes.set_xlabel("Times as fast")
        axes.margins(x=0.13)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


def main(reports):
    results = {
        each["name"]: each
        for path in reports
        for each in json.loads(Path(path).read_text())["results"]
        if re.match(SHOWN.get(each["suite"], ""), each["name"])
    }
    page = ROOT / "docs/performance.md"
    text = page.read_text()
    for suites, layout in {
        "jobs": jobs,
        "generate": generate,
        "compiled": compiled,
        "models": models,
        "training": training,
        "replay": listed,
        "decode": listed,
        "cpu-decode": listed,
        "calls operations serving": listed,
        "capture": capture,
        "transfers": transfers,
        "cpu-kernels": cpu_kernels,
        "cpu": listed,
        "triton": listed,
        "startup": listed,
    }.items():
        if chosen := {name: each for name, each in results.items() if each["suite"] in suites.split()}:
            text = with_section(text, suites, layout(chosen))
    page.write_text(text)
    draw(text, ROOT / "docs/speedups.svg")


if __name__ == "__main__":
    main(sys.argv[1:])
