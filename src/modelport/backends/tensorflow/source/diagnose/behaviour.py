"""Recognise a TensorFlow model whose answer does not follow from its input: it is random, or it remembers."""

from collections.abc import Callable
from typing import Any

from modelport.backends.tensorflow.source.weights import restoring
from modelport.runtime.core.errors import VerificationError
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.core.tolerance import first_difference


def check_stateless(run: Callable[[Tensors], Tensors], variables: list[Any], inputs: Tensors, gate: Gate) -> None:
    """Raises VerificationError, since nothing could be verified against such a model."""
    with restoring(variables):
        before = [variable.read_value() for variable in variables]
        first = run(inputs)
        name = first_difference(first, run(inputs), gate)
        name = name or first_difference(first, run(inputs), gate)
        if name is None:
            return
        changed = [each.name for each, old in zip(variables, before, strict=True) if (each != old).numpy().any()]
    if state := [each.removesuffix(":0") for each in changed if "seed" not in each]:
        raise VerificationError(
            f'The model keeps hidden state between calls: "{name}" depends on the calls before.\n'
            f"  {', '.join(state[:4])} changed while it ran.\n"
            "  Make that state an input and an output: initial_state and return_state, in place of stateful=True."
        )
    raise VerificationError(
        f'The model is random at inference: "{name}" differs between two runs on the same input.\n'
        "  Pass training on to dropout, or make the noise an input, so that an artifact can be verified."
    )
