"""The `trtrnn doctor` and `trtrnn paths` commands, which describe the installation."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from trtrnn.export.tools.cli.options import JsonFlag
from trtrnn.export.tools.cli.output import MISMATCH, console, print_json, print_table, say
from trtrnn.native.files import installed_files


def doctor(
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Run every op in every available runtime, and check the results."
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what works on this machine, and what to install for the rest."""
    # ONNX's reference evaluator is slow to import, and no other command needs it.
    from trtrnn.export.tools.doctor.check import check_route
    from trtrnn.export.tools.doctor.machine import describe_machine
    from trtrnn.export.tools.doctor.routes import ROUTES

    obstacles = {route.name: route.obstacle() for route in ROUTES}
    report = describe_machine()
    report["routes"] = [
        {"name": name, "available": obstacle is None, "obstacle": obstacle}
        for name, obstacle in obstacles.items()
    ]
    if not as_json:
        _print_machine(report)
    if check:
        with console(stderr=True).status("Checking"):
            report["checks"] = [
                check_route(route, dtype)
                for route in ROUTES
                if obstacles[route.name] is None
                for dtype in route.dtypes
            ]
        if not report["checks"]:
            raise ValueError("no route is available to check. Install one of the extras.")
    if as_json:
        print_json(report)
    elif check:
        say("")
        print_table(["route", "type", "result"], map(_check_row, report["checks"]))
    if any(result["failure"] for result in report.get("checks", ())):
        raise typer.Exit(MISMATCH)


def _print_machine(report: Mapping[str, Any]) -> None:
    driver = report["driver_cuda"]
    rows = [
        *((name, version or "not installed") for name, version in report["versions"].items()),
        ("CPU level", _cpu_text(report["architecture"], report["cpu_level"])),
        ("NVIDIA driver", f"runs CUDA up to {driver}" if driver else "none"),
        *((f"cuda:{index}", _gpu_text(**gpu)) for index, gpu in enumerate(report["gpus"])),
        ("providers", ", ".join(report["providers"]) or "none"),
        ("C++ plugins", report["cpp_plugins_for"] or "not built. Install with TENSORRT_ROOT set."),
    ]
    print_table(["part", "found"], rows)
    say("")
    if report["parts"]:
        fine = "new enough" if driver else "none"
        parts = [(p["name"], p["cuda"], p["obstacle"] or fine) for p in report["parts"]]
        print_table(["part", "CUDA", "driver"], parts)
        say("")
    routes = [(route["name"], route["obstacle"] or "available") for route in report["routes"]]
    print_table(["route", "status"], routes)


def _cpu_text(architecture: str, level: str) -> str:
    return f"{level} on {architecture}{', which is NEON' if architecture == 'aarch64' else ''}"


def _gpu_text(name: str, compute_capability: str, memory: int) -> str:
    return f"{name}, compute capability {compute_capability}, {memory / 2**30:.0f} GiB"


def _check_row(result: Mapping[str, Any]) -> tuple[str, str, str]:
    errors = result["errors"].values()
    if result["failure"]:
        text = f"FAILED: {result['failure']}"
    else:
        text = f"{len(errors)} ops right, within {max(errors):.0e}" if errors else "built, not run"
    return result["route"], result["dtype"], text


def paths(
    name: Annotated[
        str | None, typer.Argument(help="Print only the path of this name, for use in a script.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print where the libraries and the C header are."""
    files = installed_files()
    if name is not None:
        if name not in files:
            raise ValueError(f"the name must be one of {list(files)}, got {name!r}")
        if (files := {name: files[name]})[name] is None:
            raise ValueError(
                "the C++ TensorRT plugins were not built. In the trtrnn checkout, run: "
                "TENSORRT_ROOT=/path/to/sdk pip install ."
            )
    if as_json:
        print_json(files)
    else:
        for key, path in files.items():
            print(path if name else f"{key:<19}{path or 'not built'}")
