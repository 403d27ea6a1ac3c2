"""A TensorRT plan's inputs and outputs, in a file beside it, since only a GPU can read them from the plan."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from modelport.runtime.core.errors import InputError, first_line


@dataclass(frozen=True)
class Port:
    """A dynamic axis is -1. The values of an input that `decides_shapes` must lie between `low` and `high`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    decides_shapes: bool = False
    low: tuple[int, ...] = ()
    high: tuple[int, ...] = ()


@dataclass(frozen=True)
class Ports:
    """A plan's inputs and outputs, both in the signature's order."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


def write_ports(plan: Path, ports: Ports) -> None:
    Path(f"{plan}.json").write_bytes(TypeAdapter(Ports).dump_json(ports, indent=2))


def read_ports(plan: Path) -> Ports:
    try:
        return TypeAdapter(Ports).validate_json(Path(f"{plan}.json").read_bytes())
    except (OSError, ValidationError) as error:
        raise InputError(f"{plan}.json is missing or damaged ({first_line(error)}). Build the plan again.") from None
