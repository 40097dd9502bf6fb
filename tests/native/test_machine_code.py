"""The schedules' inner loops stay close to those of prototypes that were timed on an H200.

The prototypes have no masks, directions, initial states or optional outputs. A count includes the
instructions that a call skips, so it is an upper bound.
"""

import re

import pytest

from tests.native.machine_code import architectures, disassembled, loops, places
from trtrnn.native import core, library_path

pytestmark = pytest.mark.skipif(
    core().cuda_version() != 13000, reason="the counts are those of nvcc 13.0"
)

MOST_OVER_PROTOTYPE = 1.5
POLL, PUBLISH = r"LDG.*STRONG\.GPU", r"STG.*STRONG\.GPU"

# Each pair counts the prototype's instructions from publishing h to polling, and from polling to
# publishing.
POLLING = {
    "LstmForward<Half, false>, 2, 1": (97, 228),
    "LstmForward<Half, false>, 2, 2": (101, 242),
    "LstmForward<Half, false>, 2, 3": (111, 253),
    "LstmForward<Half, false>, 2, 4": (127, 264),
    "LstmForward<float, false>, 2, 1": (90, 289),
    "LstmForward<float, false>, 2, 2": (101, 389),
    "LstmForward<float, false>, 2, 4": (129, 598),
    "LstmForward<float, false>, 1, 6": (136, 518),
    "LstmBackward<Half, false>, 2, 4": (136, 176),
    "LstmBackward<Half, false>, 2, 8": (145, 207),
    "LstmBackward<Half, false>, 2, 12": (156, 242),
    "LstmBackward<Half, false>, 2, 16": (165, 274),
    "LstmBackward<float, false>, 2, 4": (140, 254),
    "LstmBackward<float, false>, 2, 8": (152, 392),
    "LstmBackward<float, false>, 2, 16": (169, 683),
    "LstmBackward<float, false>, 1, 24": (247, 1166),
}


@pytest.fixture(scope="module")
def kernels():
    if "90" not in architectures(library_path("trtrnn")):
        pytest.skip("built without compute capability 9.0: make test TRTRNN_CUDA_ARCH=all")
    everything = disassembled(library_path("trtrnn"))

    def matching(pattern):
        found = {name: code for name, code in everything.items() if re.match(pattern, name)}
        assert found, f"no kernel matches {pattern}"
        return found.items()

    return matching


# This is one test, because every worker that ran a part of it would disassemble the library again.
def test_the_inner_loops_are_short(kernels, subtests):
    for variant, (to_poll, to_publish) in POLLING.items():
        [(name, code)] = kernels(f"polling<{variant},")
        body = loops(code, PUBLISH)[-1]
        chain = places(body, PUBLISH)[-1] - places(body, POLL)[0]
        with subtests.test(name):
            assert chain <= MOST_OVER_PROTOTYPE * to_publish
            assert len(body) - chain <= MOST_OVER_PROTOTYPE * to_poll

    # This kernel has two loops. The shorter one runs when there is no mask.
    for element, prototype in [("float", 945), ("Half", 1025)]:
        [(name, code)] = kernels(f"prefetch<SruForward<{element}, false>, unsigned")
        with subtests.test(name):
            assert len(loops(code, "LDG")[0]) <= MOST_OVER_PROTOTYPE * prototype

    [(name, code)] = kernels("scan<ForgetMultForward<float>, unsigned int, 4, 8, 16,")
    with subtests.test(name):
        body = loops(code, "BAR")[0]
        first, second = places(body, "BAR")
        assert len(body) <= MOST_OVER_PROTOTYPE * 332
        assert second - first <= MOST_OVER_PROTOTYPE * 70

    for name, code in kernels("one_block<"):
        with subtests.test(f"{name} waits for no load between its fetch and its first exchange"):
            body = loops(code, "HMMA")[-1]
            loads = places(body, "LDG")
            step = body[loads[0] : places(body, "STS")[0]]
            assert loads[-1] < places(body, "HMMA")[0]
            assert not any(i.waits_for(body[load].counter) for i in step for load in loads)

    for name, code in kernels(r"stepwise<\w+<(float|Half|BFloat16)\b"):
        with subtests.test(f"{name} multiplies on tensor cores"):
            assert loops(code, "HMMA")
