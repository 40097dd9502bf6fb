"""Benchmark results as the rows of a Markdown table."""

from statistics import median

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
