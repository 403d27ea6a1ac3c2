"""The user's model for convert-model, in the shape that modelport takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Tensors


@dataclass(frozen=True)
class Adapted:
    """`inputs` are the model's names for them, if it has any. `arrange` makes a sample of arrays by those names.

    `outputs` are their names, where the converted file does not hold them.
    """

    model: Any
    inputs: list[str] | None
    arrange: Callable[[Tensors], Any]
    declared: Signature | None = None
    outputs: list[str] | None = None
