"""Replay an artifact's golden vectors on this machine."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from modelport.bundle.manifest import RESTORE, ArtifactRecord
from modelport.bundle.open import Bundle
from modelport.core.errors import InputError, VerificationError, first_line
from modelport.core.fidelity import Fidelity
from modelport.core.gate import Gate
from modelport.core.runtime import Runner
from modelport.core.tensors import Case, read_case
from modelport.core.tolerance import compare_exactly, compare_form


def read_stored(bundle: Bundle, path: str) -> Case:
    try:
        return read_case(bundle.folder / path)
    except Exception as error:  # A checksum shows only that it is the file that was listed.
        raise VerificationError(f"{path} holds no tensors: {first_line(error)}. {RESTORE}") from None


def replay(bundle: Bundle, record: ArtifactRecord, runner_of: Callable[[str], Runner]) -> str | None:
    """What is wrong, or None."""
    for golden in record.golden:
        case = read_stored(bundle, golden.path)
        if problem := compare(case, runner_of(golden.entry), record, bundle.manifest.gate, golden.path):
            return problem
    return None


def compare(case: Case, runner: Runner, record: ArtifactRecord, gate: Gate, label: str) -> str | None:
    """A lossy artifact rounds differently on another CPU, so it is held to its SNR."""
    try:
        outputs = dict(zip(case.outputs, map(np.asarray, runner(case.inputs)), strict=True))
    except InputError:
        raise
    except Exception as error:
        return f"it raises on {label}: {first_line(error)}"
    exact = record.precision == "fp32"
    for name, expected in case.outputs.items():
        got = outputs[name]
        if difference := compare_exactly(expected, got, gate) if exact else compare_form(expected, got):
            return f'output "{name}" differs from {label} ({difference.text})'
    # The inputs are noise, on which the arg-max means nothing.
    fidelity = Fidelity(Gate(min_snr=gate.min_snr, min_agreement=0))
    fidelity.add(case, outputs)
    shortfall = fidelity.shortfall()
    return shortfall and f"on {label}, {shortfall}"
