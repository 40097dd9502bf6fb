"""Finding a layout in which a recorded step compiles, or the reason why none does."""

import re
from collections.abc import Hashable, Sequence

from trtrnn.loops.layouts import batch_of, layouts
from trtrnn.loops.replay import Replay, Results, Run, Step
from trtrnn.loops.report import Unliftable

STEP_ERRORS = ValueError, RuntimeError, TypeError, IndexError, AssertionError
_REFUSAL = re.compile(r"scan: the step cannot be compiled, since it (.*?)(?:\. .*)?( \([^(]*\))$")
_HOPELESS = re.compile("programs lack|random|complex|CUDA")


class Scanner:
    """It remembers the layouts that have worked, and the shapes for which none has."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._working: list[Replay] = []
        self._refusals: dict[str, str] = {}

    def __call__(self, run: Run) -> Results:
        step, shapes, budgets = self._step, self._step.shapes(run.example), [run.budget]

        def charge_once(sizes: Hashable) -> None:
            if budgets and (budget := budgets.pop()):
                budget.charge((id(self), sizes))

        fitting = [each for each in self._working if batch_of(each.layout, shapes) is not None]
        errors = []
        for replay in fitting:
            try:
                return replay(run, charge_once)
            except STEP_ERRORS as error:
                errors.append(error)
        key = str([shapes, [run.example[v].dtype for v in step.constants]])
        if key in self._refusals:
            raise Unliftable(self._refusals[key])
        count = len(step.states) + len(step.outputs)
        for layout in layouts(shapes[:count], shapes[count:], may_lack_batch=bool(step.states)):
            if any(layout == each.layout for each in fitting):
                continue
            try:
                results = (replay := Replay(step, layout, run.numbers))(run, charge_once)
            except STEP_ERRORS as error:
                errors.append(error)
                if _HOPELESS.search(str(error).rpartition(" (")[0]):
                    errors = [error]
                    break
            else:
                self._working.insert(0, replay)
                return results
        reason = _reason(errors)
        # A failure under torch.func, or for want of memory, says nothing about the next call.
        if all(isinstance(error, ValueError) for error in errors[:1]):
            self._refusals[key] = reason
        raise Unliftable(reason)


def _reason(errors: Sequence[Exception]) -> str:
    """Explain the likeliest layout's failure, without the advice that suits a call of `scan`."""
    if not errors:
        return "has results with no batch axis"
    if found := next(filter(None, (_REFUSAL.match(str(error)) for error in errors)), None):
        return "".join(found.groups())
    return f"cannot be compiled: {str(errors[0]).removeprefix('scan: ').splitlines()[0]}"
