"""Results as Markdown tables and a plot."""

from statistics import median

from tests.benchmarks.targets import TARGETS

COLUMNS = ["Work", "Shape", "trtrnn, ms", "Fastest peer", "Speed-up", "Limit", "Time over limit"]


def line(cells):
    return f"| {' | '.join(cells)} |"


def table(columns, rows):
    return "\n".join(map(line, [columns, ["---"] * len(columns), *rows]))


def spread(values, form=".2f"):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def row(result):
    peer = result.fastest_peer()
    return [
        result.work,
        str(tuple(result.shape) if isinstance(result.shape, list) else result.shape),
        f"{1e3 * median(result.ours):.3g}",
        *((peer, spread(result.speedups(peer))) if peer else ("", "")),
        *((result.limit_name, spread(result.over_limit())) if result.limit else ("", "")),
    ]


def targets_table(results, targets=TARGETS):
    rows = [
        [
            target.text + (f", against {target.peer}" if target.peer else ""),
            "geometric mean" if target.on_average else "worst shape",
            f"at {'least' if target.peer else 'most'} {target.bound:.3g}",
            f"{measured[0]:.2f}" + ("" if measured[1] else ", **missed**"),
        ]
        for target in targets
        if (measured := target.measured(results))
    ]
    return table(["Work", "Judged by", "Target", "Measured"], rows)


def plot(results, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    shown = [result for result in reversed(results) if result.peers]
    figure = Figure((8, 1 + len(shown) / 6), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="speed-up over the fastest peer, with its range")
    ratios = [result.speedups(result.fastest_peer()) for result in shown]
    middles = list(map(median, ratios))
    colors = ["tab:blue" if middle >= 1 else "tab:red" for middle in middles]
    axes.hlines(range(len(shown)), list(map(min, ratios)), list(map(max, ratios)), colors)
    axes.scatter(middles, range(len(shown)), 12, colors)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(shown)), [f"{r.work} {r.shape}" for r in shown], fontsize=7)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(y=0.01)
    axes.grid(axis="x", which="both", alpha=0.3)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "trtrnn"}):
        figure.savefig(path, metadata={"Date": None})
