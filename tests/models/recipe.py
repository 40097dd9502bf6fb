"""What a recipe is, and the helpers that recipes share."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

FOLDER = Path(__file__).parents[2] / "build/models"
SITE = FOLDER / "site"

RECIPES = {}


@dataclass(frozen=True)
class Recipe:
    """How to construct one published model, and its arguments at any size."""

    field: str
    package: str
    make: Callable
    """Returns the model, and a function from (time, batch) to a tuple of its arguments."""

    @property
    def name(self):
        return self.make.__name__

    @property
    def description(self):
        return " ".join(self.make.__doc__.split())


def recipe(field, package):
    """Register a recipe. Its docstring becomes the model's description in the docs."""

    def register(make):
        RECIPES[make.__name__] = Recipe(field, package, make)
        return make

    return register


def skip_init(*packages):
    """Make these packages' modules importable without running the packages' `__init__.py`.

    Those files import trainers, data sets and image readers, with hundreds of megabytes of
    dependencies that the models do not use.
    """
    for name in packages:
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def use_packages():
    """Make the installed packages importable, behind those of the environment."""
    sys.path.append(str(SITE))
    # These load native libraries that no model here calls, and that need a CUDA build of torch.
    skip_init("torchaudio", "torchvision")


def amplified(model):
    """Double the weights of a model whose output would otherwise barely depend on its input."""
    for weight in model.parameters():
        weight.data *= 2
    return model


def descending_lengths(time, batch):
    """Return lengths that fall from `time` to about half of it."""
    return torch.linspace(time, time // 2 + 1, batch).long()


def unsorted_lengths(time, batch):
    return descending_lengths(time, batch).roll(1)


def mask_of(lengths):
    """Return a (batch, time) mask that is true within each row's length."""
    return torch.arange(lengths.max()) < lengths[:, None]
