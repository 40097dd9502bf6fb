"""Benchmark results as the rows of a Markdown table."""

from statistics import median

COLUMNS = ["Work", "Shape", "trtrnn, ms", "Fastest peer", "Speed-up", "Limit", "Time over limit"]
CPU_COLUMNS = ["Threads", *COLUMNS, "Over each peer", "Errors"]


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


def cpu_row(result):
    speedups = (f"{peer} {median(result.speedups(peer)):.2f}" for peer in result.peers)
    errors = (f"{name} {error:.0e}" for name, error in result.errors.items())
    return [str(result.threads), *row(result), ", ".join(speedups), ", ".join(errors)]
