"""Which artifact `load` falls back on, where the default one is wrong or cannot run."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from modelport.runtime.engines.runner import KERNELS


class Contender(NamedTuple):
    """A verified artifact. `options` are its runtime's, and `narrowness` is how much its domain leaves out."""

    name: str
    precision: str
    options: Mapping[str, Any]
    narrowness: tuple[int, int]
    cost: float


def can_be_fallback(precision: str, options: Mapping[str, Any]) -> bool:
    return precision == "fp32" and not options.get(KERNELS)


def choose_fallback(default: str, contenders: list[Contender]) -> str | None:
    """It should take any input on any machine, and only then be fast. None if the default is that one itself."""
    exact = [each for each in contenders if can_be_fallback(each.precision, each.options)]
    exact.sort(key=lambda each: (each.options.get("device") == "cuda", each.narrowness, each.cost))
    return exact[0].name if exact and exact[0].name != default else None
