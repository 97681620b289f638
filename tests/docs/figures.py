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

HEADLINES = {
    "copies-small": "Replay of 256 small copies",
    "torch-copies": "Replay of 256 small copies that PyTorch captured",
    "chains-small": "Replay of 512 small kernels in 16 chains",
    "1024 MiB up, copy": "Upload of a 1 GiB NumPy array",
    "decode, a token": "Decode at Qwen3-0.6B's size, against torch.compile",
    "512 tiny kernels in 1 chain(s)": "Replay of 512 kernels on the CPU, against Warp",
    "serial": "Replay of 512 kernels in one chain",
    "large kernels": "Replay of kernels that fill the GPU",
}
TRANSFERS = ["up, asarray", "up, copy", "up, memcpy", "down, numpy()", "down, copy", "down, memcpy"]


def number(value):
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def ratio(result):
    if result is None or result["ratio"] is None:
        return ""
    text = f"{result['ratio']:.{1 if result['ratio'] >= 10 else 2}f}"
    return f"**{text}**" if result["missed"] else text


def listed(results):
    def row(result):
        peer, others = result["best_peer"], {"C loop": result["floor"], **result["others"]}
        beside = ", ".join(f"{name} {number(time)}" for name, time in others.items() if time)
        times = number(result["ours"]), f"{peer} {number(result['peers'][peer])}"
        return [result["name"], *times, ratio(result), f"{result['target']:g}", beside]

    rows = list(map(row, results.values()))
    heading = ["", "Ours, µs", "Against", "Ratio", "Target", *["Also"] * any(row[-1] for row in rows)]
    return table(heading, [row[: len(heading)] for row in rows])


def transfers(results):
    sizes = dict.fromkeys(name.removesuffix(" up, copy") for name in results if name.endswith(" up, copy"))

    def row(size):
        rates = [number(results[f"{size} {way}, copy"]["others"]["GB/s"]) for way in ("up", "down")]
        return [size, *(ratio(results.get(f"{size} {way}")) for way in TRANSFERS), " / ".join(rates)]

    return table(["", *TRANSFERS, "GB/s, up / down"], map(row, sizes))


def operations(results):
    def cell(name):
        if name not in results:
            return ["", ""]
        ratios = filter(None, (ratio(results.get(name + way)) for way in ("", ", flat")))
        return [number(results[name]["ours"]), " / ".join(ratios)]

    names = dict.fromkeys(name.partition(" ")[2] for name in results if not name.endswith(", flat"))
    rows = [[name, *cell(f"nvidia {name}"), *cell(f"cpu {name}")] for name in names]
    return table(["", "GPU, µs", "Ratio / flat", "CPU, µs", "Ratio / flat"], rows)


def draw(results, path):
    ratios = dict(
        sorted(((label, results[name]["ratio"]) for name, label in HEADLINES.items()), key=lambda bar: bar[1])
    )
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "infinirt", "font.size": 10}):
        figure = Figure((8, 3.2), layout="constrained")
        axes = figure.subplots()
        axes.bar_label(
            axes.barh(list(ratios), list(ratios.values()), color="#2b6cb0"), fmt="%.1fx", padding=3
        )
        axes.set_xlabel("Times as fast as the best peer")
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


def main(reports):
    results = {
        each["name"]: each for path in reports for each in json.loads(Path(path).read_text())["results"]
    }
    page = ROOT / "docs/performance.md"
    text = page.read_text()
    for suites, layout in {
        "decode replay emulated": listed,
        "calls serving": listed,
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
