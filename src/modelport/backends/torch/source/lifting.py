"""Find what a PyTorch model's answer depends on besides its inputs, and make inputs of that too."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from modelport.backends.torch.repairs.interpret import has_scripts, with_scripts_interpreted
from modelport.backends.torch.source.call import TorchCall, reference_mode
from modelport.backends.torch.source.devices import rng_state
from modelport.backends.torch.source.draws import Draws
from modelport.backends.torch.source.kept_state import (
    NEXT_STATE,
    STATE,
    KeptState,
    OpenedScript,
    changed,
    held_by,
    with_scripts_opened,
)
from modelport.build.reference.binding import bind_samples
from modelport.build.reference.initial_state import find_initial_state
from modelport.build.samples.read import Sample
from modelport.build.sources.source import Lifted
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.state import next_state
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.core.tolerance import first_difference

_CALLS = 12  # Some state shows only once a buffer has filled.


def lift(entry: TorchCall, given: Iterable[Sample], has_state: bool) -> Lifted:
    """Whatever cannot be lifted stays as it is, and the check for repeatability then says what it is."""
    entry = copy.copy(entry)
    samples = list(given)
    first = next(bind_samples(entry, samples))[1]
    before, used = rng_state(entry.device), entry.fresh()
    try:
        entry.run(used, first)
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
        entry.needs_gradients = True
    if not torch.equal(before, rng_state(entry.device)):
        entry.draws = _depends_on_draws(entry, first) and _is_interpreted_rightly(entry, first)
    if not has_state and _may_have_changed(entry, used):
        with contextlib.suppress(Exception):
            if stateful := _with_state(entry, samples):
                return Lifted(stateful, {NEXT_STATE: STATE})
    return Lifted(entry)


def written_inputs(entry: TorchCall, samples: Iterable[Sample]) -> dict[str, str]:
    """A caller may count on finding there what the model wrote, as in a cache. Samples may call it in several ways."""
    written: dict[str, str] = {}
    for sample in samples:
        trial = copy.copy(entry)
        with contextlib.suppress(Exception), reference_mode(entry.device):
            tensors = trial.values(next(bind_samples(trial, [sample]))[1])
            trial.invoke(trial.fresh(), tensors)
            names = [name for name, each in tensors.items() if isinstance(each, torch.Tensor) and each._version]
            written |= {f"written.{name}": name for name in names}
    return written


def _depends_on_draws(entry: TorchCall, inputs: Tensors) -> bool:
    """Also where a temperature of zero hides it. A model that seeds the generator itself does not."""
    answers, ends = [], []
    for seed in range(2):
        torch.manual_seed(seed)
        answers.append(entry.first_answer(inputs))
        ends.append(rng_state(entry.device))
    if first_difference(answers[0], answers[1], Gate()):
        return True
    if torch.equal(*ends):
        return False
    try:
        with Draws(None, entry.device):
            return bool(first_difference(answers[0], entry.first_answer(inputs), Gate()))
    except Exception:  # It has used a NaN.
        return True


def _is_interpreted_rightly(entry: TorchCall, inputs: Tensors) -> bool:
    """Seeded, TorchScript runs in our interpreter. From one state of the generator, that must give torch's answer."""
    if not has_scripts(entry.module):
        return True
    answers = []
    for module in (entry.fresh(), with_scripts_interpreted(entry.fresh(), [])):
        torch.manual_seed(0)
        answers.append(entry.run(module, inputs))
    return not first_difference(answers[0], answers[1], Gate())


def _may_have_changed(entry: TorchCall, used: torch.nn.Module) -> bool:
    return has_scripts(used) or bool(changed(held_by(entry.module), held_by(used)))


def _with_state(entry: TorchCall, samples: Sequence[Sample]) -> TorchCall | None:
    calls = list(itertools.islice(itertools.cycle(inputs for _, inputs in bind_samples(entry, samples)), _CALLS))
    used = entry.fresh()
    opened = with_scripts_opened(entry.fresh(), _after(entry, entry.fresh(), calls[0]), entry.method)
    lifted = copy.copy(entry)
    lifted.module, lifted.method = opened, "forward" if isinstance(opened, OpenedScript) else entry.method
    first, running = held_by(lifted.fresh()), lifted.fresh()
    paths = changed(first, held_by(_after(lifted, running, calls[0])))
    if not paths:
        return None
    expected = [entry.run(used, inputs) for inputs in calls]
    alone = [entry.first_answer(inputs) for inputs in calls[: len(samples)]]
    if not any(first_difference(alone[n % len(alone)], each, Gate()) for n, each in enumerate(expected)):
        return None  # It only keeps a table, or its last results.
    for inputs in calls[1:]:
        paths += changed(first, held_by(_after(lifted, running, inputs)))
    held = held_by(running)
    later = {path: held[path] for path in dict.fromkeys(paths)}
    keyword = inspect.Parameter(STATE, inspect.Parameter.KEYWORD_ONLY, default=None)
    lifted.spec = entry.spec.replace(
        parameters=sorted([*entry.spec.parameters.values(), keyword], key=lambda p: p.kind)
    )
    for is_flagged in (False, True):
        lifted.kept = KeptState({path: first[path] for path in later if path in first}, later, is_flagged)
        lifted.running = lifted.fresh()
        with contextlib.suppress(Exception):
            if _streams_alike(lifted, samples[0], calls, expected):
                return lifted
    return None


def _after(entry: TorchCall, module: torch.nn.Module, inputs: Tensors) -> torch.nn.Module:
    entry.run(module, inputs)
    return module


def _streams_alike(lifted: TorchCall, first: Sample, calls: Sequence[Tensors], expected: Sequence[Tensors]) -> bool:
    """The lifted entry becomes the reference, so it is held to the model as its user calls it."""
    lifted = copy.copy(lifted)
    args, kwargs = lifted.layout.fill(calls[0])
    arguments = dict(zip(lifted.parameters(), args, strict=False)) | kwargs
    pairs, state = find_initial_state(lifted, {NEXT_STATE: STATE}, dataclasses.replace(first, data=arguments))
    next(lifted.bind([("", arguments | state)]))
    for inputs, wanted in zip(calls, expected, strict=True):
        outputs = lifted.first_answer(inputs | state)
        if first_difference(wanted, outputs, Gate()):
            return False
        after = next_state(pairs, outputs)
        if any(np.ndim(after[name]) != np.ndim(state[name]) for name in state):
            return False
        state = after
    return True
