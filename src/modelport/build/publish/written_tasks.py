"""The workers' tasks for the last check. The artifact's worker loads the bundle, and the source's judges `predict`."""

import dataclasses
import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modelport.build.core.fidelity import real_positions
from modelport.build.encoders.drawings import drawing
from modelport.build.reference.probes import Probe, Probes
from modelport.build.reference.reference import EntryReference
from modelport.build.reference.task.inputs import inputs_to_answer
from modelport.build.reference.task.settle import is_same_answer
from modelport.build.verify import gates
from modelport.build.verify.stability import measure_noise
from modelport.build.verify.tally import Fidelity
from modelport.build.workers import artifact_tasks
from modelport.build.workers.source_tasks import source_of
from modelport.build.workloads.calls import FEW_TOKENS, Generated
from modelport.runtime.core.channels import read_scales
from modelport.runtime.core.draws import SEED
from modelport.runtime.core.gate import GROSS_SNR_DB, Gate
from modelport.runtime.core.tensors import Case, Tensors, describe_shapes, read_case, write_case
from modelport.runtime.engines.runner import call_by_name
from modelport.runtime.generation.rules import TOKENS
from modelport.runtime.model.entries import LoadedEntry
from modelport.runtime.model.load import LoadedModel, load, open_predictor
from modelport.runtime.tasks.predictor import TaskPredictor
from modelport.runtime.tasks.record import TaskRecord

_PREDICTIONS = "predictions.pickle"


@dataclass(frozen=True)
class EntryChecks:
    """`noise` has the path of each sample on which the source's is known, with its file."""

    name: str
    samples: tuple[Probe, ...]
    scales: Path
    noise: tuple[tuple[Path, Path], ...]


def own_answers(entry: str, samples: tuple[Probe, ...], folder: Path) -> Probes:
    """The samples again, with the open artifact's answers."""
    answered = []
    for sample in samples:
        inputs, path = read_case(sample.path).inputs, folder / f"{entry}-{sample.path.name}"
        write_case(path, Case(inputs, call_by_name(*artifact_tasks.opened(entry), inputs)))
        answered.append(dataclasses.replace(sample, path=path))
    return Probes(tuple(answered))


def check_loaded(
    bundle: Path, artifact: str, checks: tuple[EntryChecks, ...], gate: Gate, generated: Generated | None, folder: Path
) -> str | None:
    """What is wrong. What `predict` did is left in `folder`, for `check_predictions`."""
    with warnings.catch_warnings(action="ignore"):
        model = load(bundle, artifact)
        for each in checks:
            if problem := _check_entry(model, each, gate):
                return problem
        if generated:
            given: dict[str, Any] = FEW_TOKENS | read_case(generated.inputs).inputs
            tokens = model.generate(**given).tolist()
            if tokens != generated.tokens:
                return f"it generates {tokens[0][-4:]}, and not {generated.tokens[0][-4:]}"
        if task := model._bundle.manifest.task:
            _predict(model, task, folder)
    return None


def _check_entry(model: LoadedModel, checks: EntryChecks, gate: Gate) -> str | None:
    record = model._bundle.manifest.entries[checks.name]
    has_variants = record.form is not None and bool(record.form.parameters)
    entry = LoadedEntry(model._runners, checks.name) if has_variants else model.entry(checks.name)
    written = record.form.written if record.form else {}

    def call(inputs: Tensors) -> Tensors:
        given = {name: array.copy() for name, array in inputs.items() if name != SEED}
        return entry(**given) | {output: given[name] for output, name in written.items()}

    if SEED in record.signature.input_names:  # It draws its own noise, so it can only be seen to run.
        failures: list[gates.Mismatch] = []
        list(gates.answers(call, checks.samples[:1], failures))
        return next((each.text for each in failures), None)
    noise = {
        path: read_case(file).outputs for path, file in checks.noise if any(path == s.path for s in checks.samples)
    }
    found = gates.check_exact(call, checks.samples, gate, read_scales(checks.scales), noise)
    return next((each.text for each in found.mismatches), None)


def _predict(model: LoadedModel, task: TaskRecord, folder: Path) -> None:
    calls: list[Case] = []

    def noting(entry: Callable[[Tensors], Tensors]) -> Callable[[Tensors], Tensors]:
        def call(inputs: Tensors) -> Tensors:
            calls.append(Case({name: array.copy() for name, array in inputs.items()}, entry(inputs)))
            return calls[-1].outputs

        return call

    items, options = inputs_to_answer(task, (), task.sound.rate if task.sound else None)
    if task.outputs == (TOKENS,):
        model.predict(items[0], max_new_tokens=2)
        if task.tiling:
            model.predict(drawing(0, 40, 400), text=items[0], max_new_tokens=1)
        return
    answers = [each.value for each in open_predictor(model, noting).answers(items, options)]
    (folder / _PREDICTIONS).write_bytes(pickle.dumps((items, options, calls, answers)))


def check_predictions(
    run: Path, entry: EntryReference, task: TaskRecord, assets: Path, is_exact: bool, gate: Gate, folder: Path
) -> str | None:
    """`predict` has to give the artifact what it would give the source, and to read the same answers from its outputs.

    Those outputs are held to the source's. Comparing the answers alone would make a fault of every near tie.
    """
    items, options, calls, answers = pickle.loads((folder / _PREDICTIONS).read_bytes())  # noqa: S301
    source, pending, problems = source_of(run).entries[entry.name], list(calls), list[str]()

    def replayed(inputs: Tensors) -> Tensors:
        case: Case = pending.pop(0)
        if inputs.keys() != case.inputs.keys() or not all(np.array_equal(inputs[n], case.inputs[n]) for n in inputs):
            problems.append(f"predict makes other inputs than {describe_shapes(inputs)}")
        return case.outputs

    wanted = [each.value for each in TaskPredictor(task, assets, entry.signature, replayed).answers(items, options)]
    if problems or not is_same_answer(answers, wanted):
        return next(iter(problems), "predict reads other answers from the same outputs")
    usual, fidelity = read_scales(entry.scales), Fidelity(gate)
    for case in calls if SEED not in entry.signature.input_names else ():
        whole = source(case.inputs)
        expected = {name: whole[name] for name in task.outputs}
        got = {name: _with_padding_of(array, case.outputs[name], case.inputs) for name, array in expected.items()}
        if is_exact and any(gates.differences(expected, got, gate, usual, {})):
            noise = measure_noise(source, Case(case.inputs, whole), usual, is_sample=False, thorough=True)
            for name, difference in gates.differences(expected, got, gate, usual, noise):
                return f'in predict, output "{name}" is wrong at {describe_shapes(case.inputs)} ({difference.text})'
        if all(got[name].shape == array.shape for name, array in expected.items()):
            fidelity.add(Case(case.inputs, expected), got)
    if not is_exact and not (snr_db := fidelity.snr_db()) >= GROSS_SNR_DB:
        return f"in predict, it is as much error as signal ({snr_db:.1f} dB SNR)"
    return None


def _with_padding_of(expected: Any, got: Any, inputs: Tensors) -> Any:
    """`predict` does not read the padding, and has told the artifact so."""
    if got.shape != expected.shape or got.ndim < 2:
        return got
    real = real_positions(inputs, got.shape[:2])
    return np.where(real.reshape(real.shape + (1,) * (got.ndim - 2)), got, expected)
