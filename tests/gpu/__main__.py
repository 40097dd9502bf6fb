"""Check the CUDA kernels on this machine's GPU, or on the emulator if it has none."""

import argparse
import os
import sys
from pathlib import Path

from tests.gpu import stages, tables


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stages", nargs="*", help=f"any of {', '.join(stages.STAGES)} (default: all)"
    )
    parser.add_argument(
        "--publish",
        action="store_true",
        help="run nothing, and copy the last results to docs/gpu.md",
    )
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.stages if name not in stages.STAGES]:
        parser.error(f"the stages are {', '.join(stages.STAGES)}, got {unknown[0]}")
    folder = Path(os.environ.get("TRTRNN_GPU_RESULTS") or "build/gpu/results").resolve()

    if options.publish:
        if not (records := tables.read(folder)):
            parser.error(f"{folder} holds no results. Run: make gpu-check")
        print(tables.markdown(records))
        return tables.publish(records, stages.ROOT / "docs" / "gpu.md")

    machine, records = stages.this_machine(), []
    for name in options.stages or stages.STAGES:
        print(f"\n== {name}, on {machine.name}", flush=True)
        records.append(stages.run(name, stages.STAGES[name], machine, folder))
    print(f"\n{tables.markdown(records)}\n\nThe results are in {folder}.")
    if machine.emulated:
        print("PyTorch sees no GPU, so this was the emulator, whose times mean nothing.")
    return any(record["outcome"] not in ("passed", "skipped") for record in records)


if __name__ == "__main__":
    sys.exit(int(bool(main())))
