"""What convert-model learns from its worker, which alone imports the user's code; and the file of tensor names."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from modelport.runtime.core.signature import Signature, TensorSpec


@dataclass(frozen=True)
class Notes:
    """`unknown` are the flags that nothing took. The rest are the names that `get_model` gave."""

    unknown: Sequence[str] = ()
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self)))


def read_notes(path: Path) -> Notes:
    return Notes(**json.loads(path.read_text() or "{}"))


def describe_tensors(notes: Notes, signature: Signature) -> str:
    """As YAML, for the loader of NVIDIA's toolkit. It pairs names with tensors by their order, so that is kept."""
    sides = {
        "inputs": _described(notes.inputs or (), signature.inputs),
        "outputs": _described(notes.outputs or (), signature.outputs),
    }
    return yaml.safe_dump(sides, indent=4, sort_keys=False)


def _described(names: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, Any]:
    if set(names) == {spec.name for spec in specs}:
        names = [spec.name for spec in specs]
    return {
        name: {"name": name, "dtype": spec.dtype, "shape": [-1 if isinstance(s, str) else s for s in spec.shape]}
        for name, spec in zip(names, specs, strict=False)
    }
