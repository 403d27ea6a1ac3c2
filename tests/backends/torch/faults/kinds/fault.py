"""The registry of models that break exporters, and makers for their inputs."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

Inputs = Callable[[], list[dict[str, torch.Tensor]]]


@dataclass(frozen=True)
class Fault:
    """A model, the samples a user would give, and later inputs that the product must never read."""

    name: str
    model: Callable[[], nn.Module]
    samples: Inputs
    checks: Inputs


FAULTS: dict[str, Fault] = {}


def _seeded(seed, make):
    def call():
        torch.manual_seed(seed)
        return make()

    return call


def fault(*, samples: Inputs, checks: Inputs):
    """Register a module class as `<file stem>.<ClassName>`."""

    def register(cls):
        name = f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}"
        FAULTS[name] = Fault(name, _seeded(0, lambda: cls().eval()), _seeded(1, samples), _seeded(2, checks))
        return cls

    return register


def all_faults() -> dict[str, Fault]:
    """Import every kind and return the registry."""
    for path in sorted(Path(__file__).parent.glob("*.py")):
        importlib.import_module(f"{__package__}.{path.stem}")
    return FAULTS


def noise(*shapes, scale=1.0) -> Inputs:
    """Gaussian `x` of each shape; `scale` is one number, or one for each shape."""
    scales = scale if isinstance(scale, tuple) else (scale,) * len(shapes)
    return lambda: [
        {"x": s * torch.randn(shape) if s else torch.zeros(shape)} for s, shape in zip(scales, shapes, strict=True)
    ]


def ragged(*batches) -> Inputs:
    """Eight-wide frames `x` with their `lengths`."""
    return lambda: [{"x": torch.randn(len(b), max(b), 8), "lengths": torch.tensor(b)} for b in batches]


def _mask(lengths, left):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return mask.flip(1) if left else mask


def masked(*batches, left=False) -> Inputs:
    """Eight-wide frames `x` with a `mask` that is true on the real ones."""
    return lambda: [{"x": torch.randn(len(b), max(b), 8), "mask": _mask(b, left)} for b in batches]


def tokens(*batches) -> Inputs:
    """Token `ids` below 40, padded with zeros."""
    return lambda: [{"ids": torch.randint(1, 40, (len(b), max(b))) * _mask(b, False)} for b in batches]


def indexed(*counts, repeats=False) -> Inputs:
    """Eight-wide rows `x`, each with an `index` below 12."""
    return lambda: [
        {"x": torch.randn(n, 8), "index": torch.randint(5, (n,)) if repeats else torch.randperm(12)[:n]} for n in counts
    ]
