"""A device profile: one JSON file with each kind of kernel's timings, and the regressor that was fitted to them.

Every format version stays readable. A new key needs a default; a change that an older reader would misread needs a
new FORMAT_VERSION. That goes for what a kernel's kind and sizes mean, and for the reference networks.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from modelport.backends.onnx.kernels.choices import KNOWN_PATHS
from modelport.build.system.staging import staged_file
from modelport.latency.kernel import traffic
from modelport.latency.reference import Pace, Positive
from modelport.latency.regressor import TERMS, Regressor, feature
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.core.tensors import Array
from modelport.runtime.system.cpu import Cpu

FORMAT_VERSION = 1
MAX_PROFILE_BYTES = 128 << 20
ONNX_RUNTIME = "onnxruntime"
_MARK = "modelport device profile"
_AGAIN = "Copy it again, or run modelport latency calibrate."


@dataclass(frozen=True)
class Table:
    """A row has a number for each column, and then its time."""

    columns: tuple[str, ...]
    rows: list[list[int | float]]
    regressor: Regressor | None = None

    def arrays(self) -> tuple[dict[str, Array], Array]:
        *columns, ms = np.array(self.rows, np.float64).T
        return dict(zip(self.columns, columns, strict=True)), ms


@dataclass(frozen=True)
class DeviceProfile:
    """`pace` is the device's usual one. Times are multiples of a pace's unit; without one, as after an import, they
    are milliseconds.

    `block` is the runtime's channel block on the device, or 0. `error` is a prediction's relative margin when the pace
    is known, and `unscaled_error` when it is not; both come from networks that the profile had not seen. `errors` has
    each theme's mean error of a kernel. `seconds` is all calibration so far. `kernels_path` is the instruction set
    that modelport's kernels were timed in, if they were.
    """

    format_version: int
    kind: str
    runtime: str
    runtime_version: str
    cpu: Cpu
    threads: Annotated[int, Field(ge=1, le=1 << 16)]
    block: int
    pace: Pace | None
    error: Positive
    unscaled_error: Positive
    seconds: Annotated[float, Field(ge=0, lt=1e12)]
    networks: Annotated[int, Field(ge=0)]
    errors: dict[str, Positive] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    kernels_path: str | None = None


_ADAPTER = TypeAdapter(DeviceProfile)


def new_profile(runtime: str, version: str, cpu: Cpu, threads: int, block: int = 0) -> DeviceProfile:
    return DeviceProfile(FORMAT_VERSION, _MARK, runtime, version, cpu, threads, block, None, 0.5, 0.5, 0.0, 0)


def write_profile(path: Path, profile: DeviceProfile) -> None:
    with staged_file(path) as staged:
        staged.write_bytes(_ADAPTER.dump_json(profile) + b"\n")


def is_profile(path: Path) -> bool:
    """Of any version, whole or not."""
    with path.open("rb") as file:
        return _MARK in file.read(4096).replace(b"\0", b"").decode(errors="replace")


def check_replaceable(path: Path) -> None:
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_profile(path))):
        raise InputError(f"{path} exists and is not a device profile, so it is never replaced. Choose another output.")


def read_profile(path: Path, name: str | None = None) -> DeviceProfile:
    """`name` is what errors call it."""
    name = name or str(path)
    if not path.is_file():
        raise InputError(f"There is no device profile at {name}. Make one: modelport latency calibrate -o PROFILE")
    if path.stat().st_size > MAX_PROFILE_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_PROFILE_BYTES >> 20} MiB for a device profile.")
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        if is_profile(path):
            raise InputError(f"{name} is damaged: it is not JSON ({first_line(error)}). {_AGAIN}") from None
        data = None
    if not isinstance(data, dict) or data.get("kind") != _MARK:
        raise InputError(f"{name} is not a device profile. For a PaddleSlim table, use modelport latency import.")
    version = data.get("format_version")
    if type(version) is not int or version < 1:
        raise InputError(f"{name} is damaged: it has no valid format_version. {_AGAIN}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{name} has format version {version}, which is newer than this modelport reads ({FORMAT_VERSION}). "
            "Upgrade modelport."
        )
    try:
        profile = _ADAPTER.validate_python(data)
        problem = next(_problems(profile), None)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    if problem:
        raise InputError(f"{name} is damaged: {problem}. {_AGAIN}")
    return profile


def _problems(profile: DeviceProfile) -> Iterator[str]:
    if not profile.tables:
        yield "it has no timings"
    if profile.kernels_path not in (None, *KNOWN_PATHS):
        yield f"{profile.kernels_path!r} is no instruction set of the kernels"
    for kind, table in profile.tables.items():
        if {len(row) for row in table.rows} != {len(table.columns) + 1} or traffic(0, 0, 0).keys() - set(table.columns):
            yield f"the rows of {kind!r} do not fit its columns"
        if not all(0 <= value < 1 << 62 for row in table.rows for value in row) or not table.arrays()[1].all():
            yield f"{kind!r} has a negative size, or a time that is not above 0"
        if table.regressor and not _is_well_formed(table.regressor, table.columns):
            yield f"the regressor of {kind!r} is malformed"


def _is_well_formed(regressor: Regressor, columns: tuple[str, ...]) -> bool:
    try:
        for name in regressor.features:
            with np.errstate(all="raise"):
                feature(name, dict.fromkeys(columns, np.ones(1)), np.ones(1))
    except (LookupError, ValueError, ArithmeticError):
        return False
    trees, costs = regressor.trees, regressor.costs
    depth = len(trees[0].features) if trees else 1
    shapes = {(len(tree.features), len(tree.thresholds), math.log2(len(tree.leaves) or 1)) for tree in trees}
    return (
        len(costs) == len(TERMS)
        and costs[0] > 0
        and all(0 <= cost < 1e12 for cost in costs)
        and depth > 0
        and shapes <= {(depth, depth, depth)}
        and all(0 <= index < len(regressor.features) for tree in trees for index in tree.features)
        and all(abs(leaf) < 1 for tree in trees for leaf in tree.leaves)
    )
