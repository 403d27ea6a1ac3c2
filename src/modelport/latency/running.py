"""Run a session on made-up inputs, and read what its profiler saw."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modelport.runtime.core.tensors import Tensors


@dataclass(frozen=True)
class Event:
    """One run of one node. `outputs` has the type and the shape of each."""

    node: str
    ms: float
    outputs: list[tuple[str, tuple[int, ...]]]


def as_call(session: Any) -> Callable[[], object]:
    random, inputs = np.random.default_rng(0), Tensors()
    for port in session.get_inputs():
        dtype = port.type.removeprefix("tensor(").removesuffix(")")
        if dtype in ("float", "float16", "double"):
            noise = np.resize(random.standard_normal(4099), port.shape)
            inputs[port.name] = noise.astype("float32" if dtype == "float" else dtype)
        else:  # 1 is a valid token, and a mask that hides nothing.
            inputs[port.name] = np.ones(port.shape, dtype)
    return lambda: session.run(None, inputs)


def end_profiling(session: Any) -> list[Event]:
    path = Path(session.end_profiling())
    events = json.loads(path.read_bytes())
    path.unlink()
    return [
        Event(
            event["name"].removesuffix("_kernel_time"),
            (event["dur"] + 0.5) / 1000,  # It is in whole microseconds, rounded down.
            [(kind, tuple(shape)) for each in event["args"]["output_type_shape"] for kind, shape in each.items()],
        )
        for event in events
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time")
    ]
