"""Call an entry chunk by chunk, carrying its state."""

from collections.abc import Callable
from typing import Any

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.nesting import flatten_inputs
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.state import Pairs, fit_state, next_state
from modelport.runtime.core.tensors import Tensors


class Stream:
    """Call it with the entry's inputs but for the state. It returns every output that the source does.

    `state` is what the next call will be given, by input name: empty until the first call, and after `reset`.
    A stream serves one thread; a model serves any number of streams.
    """

    def __init__(
        self,
        entry: Callable[..., Tensors],
        signature: Signature,
        pairs: Pairs,
        initial: Tensors,
        hides_state: bool = False,
    ) -> None:
        self.state: Tensors = {}
        self._hides_state = hides_state
        self._entry, self._signature, self._pairs, self._initial = entry, signature, pairs, initial
        names = (name for name in signature.input_names if name not in pairs.values())
        self._arguments = list(dict.fromkeys(name.partition(".")[0] for name in names))
        self._roots = {name.partition(".")[0] for name in pairs.values() if "." in name}

    def __call__(self, /, *args: Any, **inputs: Any) -> Tensors:
        inputs = name_arguments(self._arguments, args, inputs) if args else inputs
        for root in self._roots & inputs.keys():  # State that the caller gives wins, nested as it may be.
            inputs |= flatten_inputs({root: inputs.pop(root)})
        state = self.state or fit_state(self._initial, self._signature, flatten_inputs(inputs))
        if not self.state and (lacking := set(self._pairs.values()) - state.keys() - inputs.keys()):
            raise InputError(
                f'Give "{min(lacking)}" in the first call of a stream. The bundle has no initial value for it, since '
                "the first sample's may be private. To keep that one, build with --embed-samples."
            )
        outputs = self._entry(**(state | inputs))
        # A copy, since the caller may write into an output that is also state.
        self.state = {name: _copy_of(array) for name, array in next_state(self._pairs, outputs).items()}
        if self._hides_state:
            return {name: array for name, array in outputs.items() if name not in self._pairs}
        return outputs

    def reset(self) -> None:
        """Start a new stream."""
        self.state = {}


def _copy_of(value: Any) -> Any:
    """Where the chunks are tensors on a GPU, so is the state."""
    return value.clone() if hasattr(value, "clone") else value.copy()


def name_arguments(names: list[str], args: tuple[Any, ...], inputs: dict[str, Any]) -> dict[str, Any]:
    if len(args) > len(names) or not inputs.keys().isdisjoint(names[: len(args)]):
        raise InputError(f"Too many inputs. The model takes {', '.join(names)}, once each.")
    return dict(zip(names, args, strict=False)) | inputs
