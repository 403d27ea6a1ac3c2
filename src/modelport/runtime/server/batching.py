"""Whether a server may join several requests into one call."""

import sys
from collections.abc import Callable, Iterable

from modelport.runtime.bundle.golden import compare, read_stored
from modelport.runtime.bundle.manifest import ArtifactRecord, Golden
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.draws import SEED
from modelport.runtime.core.row_mixing import IndependentRows, mixes_rows
from modelport.runtime.core.rows import ROWS_APART
from modelport.runtime.core.signature import Signature, TensorSpec
from modelport.runtime.core.tensors import Case, Tensors
from modelport.runtime.engines.runner import Runner

BATCH = "batch"


def most_joined_rows(
    bundle: Bundle, record: ArtifactRecord, entry: str, runner: Runner, call: Callable[..., Tensors]
) -> int:
    """0 keeps requests apart. `runner` is the artifact's, and `call` runs the entry as a request does."""
    signature = bundle.manifest.entries[entry].signature
    if why_no_batch_axis(signature, (*signature.inputs, *signature.outputs)) or is_for_one_row(record, entry):
        return 0
    golden = golden_with_two_rows(bundle, record, entry)
    if golden is None or not rows_agree_alone(bundle, record, golden, runner):
        return 0
    # Requests come from strangers, so not even a row of infinities may move another's answer.
    axes = dict.fromkeys(signature.input_names, 0), dict.fromkeys(signature.output_names, 0)
    if mixes_rows(lambda batch: call(**batch), IndependentRows(bundle.folder / golden.path, *axes)):
        return 0
    return signature.axes[BATCH].max or sys.maxsize


def why_no_batch_axis(signature: Signature, served: Iterable[TensorSpec]) -> str | None:
    if SEED in signature.input_names:
        return "it draws noise, so whether its rows are independent cannot be checked"
    for spec in served:
        if spec.shape[:1] != (BATCH,):
            return f'"{spec.name}" does not lead with the batch axis'
        if BATCH in spec.shape[1:]:
            return f'"{spec.name}" has the batch axis twice'
    if BATCH not in signature.axes or not signature.axes[BATCH].allows(1):
        return "it does not take a batch of one"
    return None


def is_for_one_row(record: ArtifactRecord, entry: str) -> bool:
    return entry in record.options.get(ROWS_APART, {})


def golden_with_two_rows(bundle: Bundle, record: ArtifactRecord, entry: str) -> Golden | None:
    signature = bundle.manifest.entries[entry].signature
    for golden in record.golden:
        if golden.entry == entry and signature.sizes(read_stored(bundle, golden.path).inputs)[BATCH] > 1:
            return golden
    return None


def rows_agree_alone(bundle: Bundle, record: ArtifactRecord, golden: Golden, runner: Runner) -> bool:
    """Axis 0 is called the batch even where it is time, and there one client's rows would change another's answer."""
    case = read_stored(bundle, golden.path)
    for rows in (slice(1), slice(-1, None)):
        alone = Case(*({name: array[rows] for name, array in part.items()} for part in (case.inputs, case.outputs)))
        if compare(alone, runner, record, bundle.manifest.gate, golden):
            return False
    return True
