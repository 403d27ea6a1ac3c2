"""convert-model's PyTorch input: a module, with names for the inputs that it takes by position and for its outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from modelport.backends.torch.repairs.scripting import script_whole
from modelport.recipes.adapted import Adapted
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.nesting import flatten_inputs, flatten_outputs
from modelport.runtime.core.tensors import Tensors


class Converted(torch.nn.Module):
    """Takes its inputs by name. With `outputs` it returns a dict of those names, and otherwise what the model does.

    A half-precision model is compared with a float32 copy of itself, and its file still takes and gives float16.
    """

    dtype_of_weights: torch.Tensor

    def __init__(self, model: torch.nn.Module, inputs: list[str], outputs: list[str] | None) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs, self.training = model, inputs, outputs, False
        self.is_half = any(weight.dtype == torch.float16 for weight in model.parameters())
        self.register_buffer("dtype_of_weights", torch.zeros(()), persistent=False)

    def forward(self, **named: Any) -> Any:
        flat = flatten_inputs(named)
        arguments = [flat[name] for name in self.inputs]
        dtype = self.dtype_of_weights.dtype
        result = self.model(*[each.to(dtype) if each.dtype == torch.float16 else each for each in arguments])
        results = flatten_outputs(result)
        if self.is_half:
            results = {name: each.half() if each.is_floating_point() else each for name, each in results.items()}
        if self.outputs is None:
            tensors = tuple(results.values())
            return results if isinstance(result, Mapping) else tensors[0] if torch.is_tensor(result) else tensors
        if len(results) != len(self.outputs):
            raise InputError(
                f"The model gives {len(results)} outputs, but get_model() names {len(self.outputs)}: "
                f"{', '.join(self.outputs)}. Name each, in order."
            )
        ordered = [results[name] for name in self.outputs] if set(results) == set(self.outputs) else results.values()
        return dict(zip(self.outputs, ordered, strict=True))


def adapt_module(returned: Any, output_type: str, precision: str | None) -> Adapted:
    match returned:
        case (torch.nn.Module() as module, {"inputs": given, "outputs": produced}):
            inputs, outputs = list(given), list(produced)
        case _:
            raise InputError(
                'With --input-type pyt, get_model() has to return (module, {"inputs": [names], "outputs": [names]}), '
                f"not a {type(returned).__name__}."
            )

    def by_position(arrays: Tensors) -> tuple[Any, ...]:
        return tuple(arrays[n].astype(np.float32) if arrays[n].dtype == np.float16 else arrays[n] for n in inputs)

    is_script = output_type.startswith("ts-")
    if is_script and precision != "fp16":  # TorchScript keeps no names, so the file is the module itself.
        return Adapted(module, inputs, by_position, outputs=outputs)
    if output_type == "ts-script":
        module = script_whole(module.eval(), ["forward"])
    converted = Converted(module, inputs, None if is_script else outputs)
    return Adapted(converted, inputs, lambda arrays: {name: arrays[name] for name in inputs}, outputs=outputs)
