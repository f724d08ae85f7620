"""`plot.py RESULTS.json PICTURE`: the times in seconds, as medians with their ranges."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

COLOURS = {
    "outlast-loop": "#0b5394",
    "outlast-ddp": "#6fa8dc",
    "torchrun": "#e69f00",
    "ray-train": "#009e73",
    "torchft": "#cc79a7",
}

results = json.loads(Path(sys.argv[1]).read_text())
rows = {name: row["samples"] for name, row in results["rows"].items() if row["unit"] == "s"}
rows = {name: samples for name, samples in rows.items() if len(samples) > 1 and ":" not in name} or rows
figure = Figure(figsize=(8, 1.5 + 0.22 * sum(len(samples) + 1 for samples in rows.values())), layout="tight")
axes = figure.subplots()
position, middles, bars = 0, [], {}
for samples in rows.values():
    middles.append(position + (len(samples) - 1) / 2)
    for system, values in samples.items():
        median = statistics.median(values)
        spread = [[median - min(values)], [max(values) - median]]
        bars[system] = axes.barh(position, median, xerr=spread, color=COLOURS[system], ecolor="0.3")
        axes.annotate(f"  {median:.2f} s", (max(values), position), va="center", fontsize=8)
        position += 1
    position += 1
axes.set_yticks(middles, list(rows))
axes.invert_yaxis()
axes.set_xscale("log")
axes.set_xlim(0.05, 2 * axes.get_xlim()[1])
axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
axes.set_xlabel(f"Seconds, median and range\n{results['machine']}")
axes.legend(bars.values(), bars, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5, frameon=False)
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(sys.argv[2], dpi=130)
