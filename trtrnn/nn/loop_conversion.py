"""Lifting the time loops of a converted model, as far as they then give the original's results."""

import dataclasses
import functools
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from trtrnn.loops.report import LoopReport
from trtrnn.loops.scope import lifting
from trtrnn.loops.sites import Site
from trtrnn.loops.survey import Survey
from trtrnn.nn._lifted import lift_loops_of
from trtrnn.nn.comparing import Outcome, difference, outcome_of, positional, shaken
from trtrnn.nn.copying import copy_of
from trtrnn.nn.restoring import left_unchanged

# A converted model has its reports in this attribute, as plain tuples, which any release unpickles.
_REPORTS = "_trtrnn_loops"


def loops_of(model: nn.Module) -> tuple[LoopReport, ...]:
    """Return the time loops that `convert(model, example=...)` found, and what became of each."""
    found = (vars(module).get(_REPORTS, ()) for module in model.modules())
    return tuple(LoopReport(*fields) for reports in found for fields in reports)


def lift_loops(converted: nn.Module, original: nn.Module, example: Any) -> None:
    """Change `converted` in place. Only further copies of the two models are called."""
    args = positional(example)
    with left_unchanged(original), torch.inference_mode(False), torch.enable_grad():
        expected = _expected(original, args)
        trial = _quiet_copy(converted)
        calls = [functools.partial(outcome_of, trial, args, mode, False) for mode in expected]
        survey = Survey(trial, calls)
        _drop_wrong_loops(survey, converted, original, args, expected)

    owners = {path for by_path in survey.lifted.values() for path in by_path}
    for path in owners:
        own = {site: by_path[path] for site, by_path in survey.lifted.items() if path in by_path}
        loops = frozenset((survey.functions[site], site) for site in own)
        lift_loops_of(converted.get_submodule(path), set().union(*own.values()), loops)
    reports = [*survey.reports, *survey.unread]
    vars(converted)[_REPORTS] = tuple(map(dataclasses.astuple, reports))
    for report in reports:
        if report.reason:
            warnings.warn(f"{report}.", stacklevel=3)


def _expected(model: nn.Module, args: Sequence[Any]) -> dict[bool, Outcome]:
    """Return the outcome in each mode that takes the example. Batch norm may refuse one row."""
    found = {}
    for training in (model.training, not model.training):
        try:
            found[training] = outcome_of(_quiet_copy(model), args, training, True)
        except Exception as error:
            failure = error
    if not found:
        raise ValueError(f"convert: the model refuses the example: {failure}") from failure
    return found


def _drop_wrong_loops(
    survey: Survey,
    model: nn.Module,
    original: nn.Module,
    args: Sequence[Any],
    expected: dict[bool, Outcome],
) -> None:
    @functools.cache
    def rounded(training: bool) -> Outcome:
        other = _quiet_copy(original)
        return outcome_of(other, shaken(other, args), training, True)

    def problem(sites: Collection[Site]) -> str | None:
        for training, wanted in expected.items():
            try:
                with lifting(survey.scope(sites, lambda *_: None)):
                    found = outcome_of(_quiet_copy(model), args, training, True)
            except Exception as error:
                return f"made the model fail on the example: {error}"
            if text := difference(found, wanted, functools.partial(rounded, training)):
                return f"made {text} on the example"
        return None

    if not survey.lifted or not problem(set(survey.lifted)):
        return
    # A model that differs from itself, as one with noise from NumPy may, shows nothing.
    unsteady = problem(()) and "cannot be checked, as the model's results vary from call to call"
    kept: set[Site] = set()
    for site in list(survey.lifted):
        if reason := unsteady or problem({*kept, site}):
            survey.leave(site, reason)
        else:
            kept.add(site)


def _quiet_copy(model: nn.Module) -> nn.Module:
    """Copy a model again. The first copy has given the warnings."""
    with warnings.catch_warnings(action="ignore"):
        return copy_of(model)
