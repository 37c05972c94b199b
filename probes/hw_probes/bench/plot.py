"""The picture in docs/performance.md."""

import statistics
from pathlib import Path

from hw_probes.bench.launch import OURS
from hw_probes.bench.others import BARE
from hw_probes.bench.timing import p99


def draw(times: dict[str, list[float]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import ScalarFormatter

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "bench"})
    names = sorted(times, key=lambda name: -statistics.median(times[name]))
    figure = Figure(figsize=(8, 0.9 + 0.36 * len(names)), layout="constrained")
    axes = figure.subplots()
    for row, name in enumerate(names):
        middle, tail = statistics.median(times[name]), p99(times[name])
        colour = "#0b62a4" if name.startswith(OURS) else "#777777"
        axes.plot([middle, tail], [row, row], color=colour, marker="|")
        axes.plot(middle, row, "o", color=colour)
        axes.annotate(
            f"{middle:.1f}", (middle, row), xytext=(-7, 0), textcoords="offset points", ha="right", va="center"
        )
    axes.axvline(statistics.median(times[BARE]), color="#bbbbbb", linestyle=":", zorder=0)
    axes.set(
        xscale="log", xlabel="milliseconds to run true: the dot is p50, and the line ends at p99", xlim=(0.3, None)
    )
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.set_yticks(range(len(names)), names)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
