"""Time random networks on this machine, in rounds, and keep a device profile of their kernels."""

import dataclasses
import math
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from modelport.build.system.staging import check_file_destination
from modelport.latency import bench, regressor
from modelport.latency.bench import Timed
from modelport.latency.graph import channel_block
from modelport.latency.networks import OWN_THEMES, THEMES
from modelport.latency.predict import Estimator
from modelport.latency.profile import (
    ONNX_RUNTIME,
    DeviceProfile,
    Table,
    check_replaceable,
    new_profile,
    read_profile,
    write_profile,
)
from modelport.latency.reference import REFERENCE_BYTES, typical_pace
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array
from modelport.runtime.engines.onnx.kernels import chosen_path, why_no_kernels
from modelport.runtime.rpc.memory import default_memory_limit
from modelport.runtime.rpc.worker import Worker
from modelport.runtime.system.cpu import this_cpu
from modelport.runtime.system.full_disk import explaining_full_disk
from modelport.runtime.system.workspace import workspace

DEFAULT_BUDGET_SECONDS = 600.0
_MAX_NOISE_BYTES = 160 << 20
_MAX_ROWS = 10_000  # Of a kind; a quarter of that for those that only pass over memory.
_ROUND_SECONDS = 60.0
_WORK_PER_MS = 1.5e9  # The largest network's multiplications, where the arithmetic reference takes a millisecond.
_OWN_SHARE = 1.8  # The time for a theme in modelport's kernels, over that without them.
_LEAST_ERROR = 0.08
_JUDGED = 800  # Earlier networks that still count towards the profile's error.
_QUICK_TREES, _QUICK_ROWS, _TREES = 30, 2500, 300


def calibrate(path: Path, budget: float, threads: int, force: bool, progress: Callable[[str], None]) -> DeviceProfile:
    """Add `budget` seconds to the profile at `path`, which is written after every round."""
    deadline = time.monotonic() + budget
    profile = _starting_point(path, threads, force)
    noise_bytes = max(REFERENCE_BYTES, min(_MAX_NOISE_BYTES, default_memory_limit() // 16) >> 20 << 20)
    temporary = Path(tempfile.gettempdir())
    with (
        explaining_full_disk(temporary, "set TMPDIR"),
        workspace(temporary) as folder,
        Worker("calibration", on_start=lambda new: new.call(bench.set_up, folder, threads, noise_bytes)) as worker,
    ):
        pace = worker.limited(120).call(bench.time_references, min(0.5, budget / 20))
        work = _WORK_PER_MS / pace.arithmetic * min(1.0, max(0.1, (profile.seconds + budget) / 120))
        # What was timed before counts as so many networks at the profile's pace.
        paces = [profile.pace] * profile.networks if profile.pace else []
        misses, fitting, saved = np.zeros((0, 2)), 0.0, deadline - budget
        # The last fit has ten times the trees and more rows, and has to end within the budget too.
        while (left := deadline - time.monotonic() - min(budget / 8, 16 * fitting)) > 0.5 or not fitting:
            progress(f"Timing random networks: {profile.networks} so far")
            seconds = max(0.5, min(left - 2 * fitting, max(2.0, budget / 8), _ROUND_SECONDS))
            task = worker.limited(10 * seconds + 120)
            timed = task.call(bench.time_random, _shares(profile), profile.networks, seconds, work)
            paces += [network.pace for network in timed]
            profile, misses = _judged(profile, timed, misses[-_JUDGED:])
            started = time.monotonic()
            profile = _fitted(_with_rows(profile, timed), _QUICK_TREES, _QUICK_ROWS)
            fitting, spent, saved = time.monotonic() - started, time.monotonic() - saved, time.monotonic()
            profile = dataclasses.replace(profile, pace=typical_pace(paces or [pace]), seconds=profile.seconds + spent)
            write_profile(path, profile)
    progress("Fitting the regressors")
    trees = int(np.clip(_QUICK_TREES * (deadline - time.monotonic()) / (2 * fitting), _QUICK_TREES, _TREES))
    profile = _fitted(profile, trees, _MAX_ROWS)
    profile = dataclasses.replace(profile, seconds=round(profile.seconds + time.monotonic() - saved, 1))
    write_profile(path, profile)
    return profile


def _starting_point(path: Path, threads: int, force: bool) -> DeviceProfile:
    check_file_destination(path)
    check_replaceable(path)
    fresh = new_profile(ONNX_RUNTIME, onnxruntime.__version__, this_cpu(), threads, channel_block())
    fresh = dataclasses.replace(fresh, kernels_path=None if why_no_kernels() else chosen_path())
    if force or not path.exists() or not path.stat().st_size:
        return fresh
    old = read_profile(path)
    old = dataclasses.replace(old, kernels_path=old.kernels_path or fresh.kernels_path)
    for name in ("runtime", "runtime_version", "cpu", "threads", "kernels_path"):
        if getattr(old, name) != getattr(fresh, name):
            raise InputError(
                f"{path} cannot be resumed: its {name.replace('_', ' ')} is {getattr(old, name)}, and here it is "
                f"{getattr(fresh, name)}. Choose another output, or start afresh with --force."
            )
    return old


def _shares(profile: DeviceProfile) -> dict[str, float]:
    """More time goes to the themes whose new networks were predicted worst."""
    usual = statistics.mean(profile.errors.values()) if profile.errors else 1.0
    first = {name: theme[0] for name, theme in THEMES.items()}
    first |= {name: _OWN_SHARE * first[plain] for name, plain in OWN_THEMES.items() if profile.kernels_path}
    return {name: share * min(3.0, profile.errors.get(name, usual) / usual) for name, share in first.items()}


def _judged(profile: DeviceProfile, timed: Sequence[Timed], earlier: Array) -> tuple[DeviceProfile, Array]:
    """The profile with its errors on networks that it has not seen; and for each, the error and the pace's effect."""
    if not profile.tables or not timed:
        return profile, earlier
    estimator, by_theme, ratios = Estimator(profile), defaultdict(list), []
    kernels = [kernel for network in timed for kernel in network.kernels]
    paced = [dataclasses.replace(k, sizes=k.sizes | each.pace.sizes()) for each in timed for k in each.kernels]
    ends, unit = np.cumsum([len(each.ms) for each in timed])[:-1], profile.pace.unit if profile.pace else 1
    at_own, at_usual = (np.split(estimator.times(each)[0], ends) for each in (paced, kernels))
    for network, own, usual in zip(timed, at_own, at_usual, strict=True):
        ours, total = own * network.pace.unit / unit, sum(network.ms)
        by_theme[network.theme].append(min(1.0, float(np.abs(ours - network.ms).sum()) / total))
        ratios.append((ours.sum() / total, ours.sum() / usual.sum()))
    misses = np.concatenate([earlier, np.abs(np.log(ratios))])
    # These networks are odd ones, each timed once for a moment. Real models miss by their median about one time in ten.
    miss, drift = max(float(np.median(misses[:, 0])), _LEAST_ERROR), float(np.quantile(misses[:, 1], 0.9))
    error, unscaled = (round(math.expm1(each), 3) for each in (miss, math.hypot(miss, drift)))
    errors = profile.errors | {theme: max(round(statistics.mean(each), 3), 0.01) for theme, each in by_theme.items()}
    return dataclasses.replace(profile, error=error, unscaled_error=unscaled, errors=errors), misses


def _with_rows(profile: DeviceProfile, timed: Sequence[Timed]) -> DeviceProfile:
    tables = {kind: dataclasses.replace(table, rows=list(table.rows)) for kind, table in profile.tables.items()}
    for network in timed:
        repeats = defaultdict(list)
        for kernel, ms in zip(network.kernels, network.ms, strict=True):
            if not kernel.doubt:
                known = kernel.sizes | network.pace.sizes()
                table = tables.setdefault(kernel.kind, Table(tuple(known), []))
                repeats[kernel.kind, tuple(known.get(name, 0) for name in table.columns)].append(ms / network.pace.unit)
        for (kind, sizes), times in repeats.items():
            tables[kind].rows.append([*sizes, float(f"{statistics.mean(times):.4g}")])
    kept = {kind: _thinned(table, _MAX_ROWS // (4 if "run" in table.columns else 1)) for kind, table in tables.items()}
    return dataclasses.replace(profile, tables=dict(sorted(kept.items())), networks=profile.networks + len(timed))


def _thinned(table: Table, most: int) -> Table:
    """A seeded choice, in which longer kernels are likelier to stay."""
    if len(table.rows) <= most:
        return table
    draw = random.Random(len(table.rows))
    return dataclasses.replace(table, rows=sorted(table.rows, key=lambda row: draw.expovariate(row[-1] ** 0.3))[:most])


def _fitted(profile: DeviceProfile, trees: int, most: int) -> DeviceProfile:
    tables = {}
    for kind, table in profile.tables.items():
        count = min(trees, len(table.rows) // 4)
        tables[kind] = dataclasses.replace(table, regressor=regressor.fit(*_thinned(table, most).arrays(), count))
    return dataclasses.replace(profile, tables=tables)
