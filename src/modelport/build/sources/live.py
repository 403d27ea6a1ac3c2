"""Carry the objects that a Python caller passed to the worker that needs them."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelport.build.core.table import Framework, records
from modelport.build.sources.frameworks import framework_of, parts_of
from modelport.runtime.core.errors import StepError, first_line
from modelport.runtime.engines.table import resolve


@dataclass(frozen=True)
class Live:
    model: Any = None
    samples: Any = None
    params: Mapping[str, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.model is not None or self.samples is not None or bool(self.params)


_HELD: dict[Path, Live] = {}


def send(live: Live, folder: Path) -> None:
    """Write `live` into this run's private folder. Raises StepError if it cannot be pickled."""
    frameworks = filter(None, map(framework_of, parts_of(live.model)))
    framework = next((each for each in frameworks if each.pickler), None)
    try:
        if framework:
            resolve(framework.pickler).save(live, folder / f"live.{framework.name}")
        else:
            (folder / "live.pickle").write_bytes(pickle.dumps(live))
    except Exception as error:
        raise StepError(first_line(error)) from error


def hold(live: Live, folder: Path) -> None:
    """Keep `live` for tasks that run in this process, since it cannot be sent."""
    _HELD[folder] = live


def is_held(folder: Path) -> bool:
    return folder in _HELD


def release(folder: Path) -> None:
    _HELD.pop(folder, None)


def receive(folder: Path) -> Live:
    """Only ever unpickles what `send` wrote for this run."""
    live: Live = _HELD.get(folder, Live())
    if folder in _HELD:
        return live
    if (folder / "live.pickle").exists():
        live = pickle.loads((folder / "live.pickle").read_bytes())  # noqa: S301
    for framework in records(Framework).values():
        if (path := folder / f"live.{framework.name}").exists():
            live = resolve(framework.pickler).load(path)
    return live
