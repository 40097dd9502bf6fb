"""A cell that breaks the contract does not compile, and the message says which rule it broke."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Each case defines `Cell`. Most derive from one of these sound cells, and spoil one member.
PRELUDE = """
#include <string>
#include "cells/forget_mult.h"
#include "cells/gru.h"
#include "cells/lstm.h"
#include "cells/sru.h"
using namespace trtrnn;
using Linear = ForgetMultForward<float>;
using Sru = SruForward<float, false>;
using Lstm = LstmForward<float, false>;
using Reset = GruResetForward<float>;
using Candidate = GruCandidateForward<float>;
"""


def column(members, base="Linear"):
    return f"struct Cell : {base} {{ using {base}::{base}; {members} }};"


def phase(members, base="Lstm"):
    return f"struct P : {base} {{ using {base}::{base}; {members} }}; using Cell = Phases<P>;"


def counts(arguments):
    return f"struct P : Phase<float, {arguments}> {{ P(const Call&); }}; using Cell = Phases<P>;"


LARGE_TRANSITION = """
    template <class R> struct Transition { R numbers[17]; R apply(R) const; };
    template <class R> struct Step { Transition<R> transition; };
    template <class R> Step<R> prepare(const SruConstants<R>&, const auto&) const;
    void store(auto&&...) const;
"""

# Each case is paired with a part of the message that it must give.
BROKEN = {
    "a bare phase": ("struct Cell : Lstm { using Lstm::Lstm; };", "a cell must be Phases<...>"),
    "a string member": (column("std::string text;"), "a cell must be trivially copyable"),
    "no fetch": (column("int fetch;"), "a column cell needs fetch"),
    "two states": (
        column("template <class L> Values<typename L::Real, 2> initial_state(L, auto) const;"),
        "a column cell needs initial_state",
    ),
    "no transition": (column("int prepare(auto, auto) const;"), "has a transition with apply"),
    "no store_zeros": (column("int store_zeros;"), "a column cell needs store_zeros"),
    "undeclared gradients": (
        column("float* parameter_gradient(int, int64_t) const;"),
        "kParameterGradients is above 0",
    ),
    "falsely linear": (
        column("static constexpr bool kLinear = true;", "Sru"),
        "with kLinear, the transition must be two numbers",
    ),
    "a large transition": (column(LARGE_TRANSITION, "Sru"), "at most 16 numbers"),
    "nine gates": (counts("false, 9, 1, 1"), "a phase must have 1 to 8 gates"),
    "more than h exchanged": (counts("false, 1, 2, 1"), "must exchange h and nothing else"),
    "two backward products": (counts("true, 2, 1, 1"), "must have one product"),
    "a changed count": (phase("static constexpr int kGates = 3;"), "leave its counts as they are"),
    "no step": (phase("int step;"), "a phase needs Result<R> step"),
    "no store": (phase("int store;"), "a phase needs store"),
    "h owned too early": (
        "struct P : Reset { using Reset::Reset; }; using Cell = Phases<Candidate, P>;",
        "exactly one phase must own h",
    ),
    "undeclared scratch": (
        phase("Scratch<float, 1> scratch; P(const Call& c) : Lstm(c), scratch(this, c) {}"),
        "must declare kScratch = N",
    ),
}
LAUNCHERS = {"cpu": "cpu/launch.h", "cuda": "cuda/launch.cuh"}


def compiled(cells, devices):
    """Check the syntax of a file that runs cell i, in the namespace case_i, on each device."""
    source = PRELUDE + "".join(f'#include "{LAUNCHERS[device]}"\n' for device in devices)
    for i, cell in enumerate(cells):
        runs = "".join(f"{device}::run(Cell(call), call);" for device in devices)
        source += f"namespace case_{i} {{ {cell} void test(const Call& call) {{ {runs} }} }}\n"
    command = ["c++", "-xc++", "-std=c++20", "-fsyntax-only", "-w", "-"]
    command += [f"-I{ROOT / 'tests/simt/include'}", f"-I{ROOT / 'plugins'}", "-DTRTRNN_QUICK_BUILD"]
    command += ["-DTRTRNN_LEVEL=baseline", "-DTRTRNN_VECTOR_BYTES=16"]
    return subprocess.run(command, input=source, capture_output=True, text=True)


def test_the_cells_compile_until_they_are_spoiled():
    result = compiled([column(""), column("", "Sru"), phase("")], list(LAUNCHERS))
    assert result.returncode == 0, result.stderr


# All cases share one file, because parsing the headers takes longer than checking a cell.
@pytest.mark.parametrize("device", LAUNCHERS)
def test_a_broken_cell_is_refused_with_the_rule_that_it_breaks(device, subtests):
    errors = compiled([cell for cell, _ in BROKEN.values()], [device]).stderr
    reports = re.split("In instantiation of", errors)
    for i, (name, (_, message)) in enumerate(BROKEN.items()):
        own = "".join(report for report in reports if f"case_{i}::" in report)
        with subtests.test(name):
            assert message in "\n".join(re.findall("static assertion failed: (.*)", own))


def test_a_phases_constants_cannot_depend_on_the_batch_row():
    """The polling schedule loads them once for several rows."""
    cell = phase(
        "template <class L> Values<typename L::Real, 4> constants(L lanes, auto coord) const"
        "{ return Lstm::constants(lanes, Coord{coord.row, 0, 0}); }"
    )
    assert re.search(r"UnitCoord.* has no member named .row", compiled([cell], ["cpu"]).stderr)
