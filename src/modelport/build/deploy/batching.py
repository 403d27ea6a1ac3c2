"""Whether a server may join several requests into one call."""

from __future__ import annotations

import sys
from collections.abc import Callable

from modelport.build.deploy.served import EntryToServe, Served, ServedTensor, dims_of
from modelport.build.reference.reference import IndependentRows
from modelport.build.verify.rows import mixes_rows
from modelport.runtime.bundle.golden import compare, read_stored
from modelport.runtime.bundle.open import files_of
from modelport.runtime.core.draws import SEED
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.core.rows import ROWS_APART
from modelport.runtime.core.tensors import Case, Tensors, read_case
from modelport.runtime.engines.runner import open_runner

DEFAULT_MAX_BATCH_SIZE = 32
_AXIS = "batch"


def choose_batching(
    subject: EntryToServe, served: Served, keeps_state: bool, asked: int | None
) -> tuple[int, str | None]:
    """The config's max_batch_size, and why it is 0 if it is."""
    if asked == 0:
        return 0, None
    reason = served.no_batching or _shape_obstacle(subject, served, keeps_state)
    if reason is None:
        try:
            reason = _why_not_alone(subject)
        except _Unchecked as why:
            if asked is None:
                return 0, f"whether its rows are independent cannot be checked ({why}); --max-batch-size says they are"
    if reason is not None:
        if asked is not None:
            raise InputError(f'The entry "{subject.name}" cannot be batched: {reason}. Drop --max-batch-size.')
        return 0, reason
    built = subject.record.options.get("profile", {}).get(subject.name, {}).get(_AXIS)
    most: int | None = built[2] if built else subject.entry.signature.axes[_AXIS].max
    if asked is not None and most is not None and asked > most:
        raise InputError(f"--max-batch-size is {asked}, but {subject.record.name} takes at most {most}. Lower it.")
    return asked or (most if built and most else min(DEFAULT_MAX_BATCH_SIZE, most or DEFAULT_MAX_BATCH_SIZE)), None


def most_joined_rows(subject: EntryToServe, call: Callable[..., Tensors]) -> int:
    """For modelport's own server, where 0 keeps requests apart. `call` runs the entry."""
    signature = subject.entry.signature
    inputs, outputs = (
        {spec.name: ServedTensor(spec.name, spec.dtype, dims_of(spec.shape)) for spec in specs}
        for specs in (signature.inputs, signature.outputs)
    )
    if not choose_batching(subject, Served("", None, inputs, outputs), keeps_state=False, asked=None)[0]:
        return 0
    # Requests come from strangers, so not even a row of infinities may move another's answer.
    paths = (subject.bundle.folder / golden.path for golden in subject.record.golden if golden.entry == subject.name)
    path = next(path for path in paths if signature.sizes(read_case(path).inputs)[_AXIS] > 1)
    rows = IndependentRows(path, dict.fromkeys(inputs, 0), dict.fromkeys(outputs, 0))
    return 0 if mixes_rows(lambda batch: call(**batch), rows) else signature.axes[_AXIS].max or sys.maxsize


def _shape_obstacle(subject: EntryToServe, served: Served, keeps_state: bool) -> str | None:
    signature, state = subject.entry.signature, subject.entry.state
    if SEED in signature.input_names:
        return "it draws noise, so whether its rows are independent cannot be checked"
    for specs, tensors, carried in (
        (signature.inputs, served.inputs, state.values()),
        (signature.outputs, served.outputs, state.keys()),
    ):
        for spec in (spec for spec in specs if spec.name in tensors):
            dims = tensors[spec.name].dims
            if spec.shape[:1] != (_AXIS,) or dims[0] != -1:
                return f'"{spec.name}" does not lead with the batch axis'
            if _AXIS in spec.shape[1:]:
                return f'"{spec.name}" has the batch axis twice'
            if keeps_state and spec.name in carried and (not dims[1:] or -1 in dims[1:]):
                return f'the state "{spec.name}" has no fixed shape beyond the batch axis'
    if _AXIS not in signature.axes or not signature.axes[_AXIS].allows(1):
        return "it does not take a batch of one"
    return None


class _Unchecked(Exception):
    pass


def _why_not_alone(subject: EntryToServe) -> str | None:
    """Axis 0 is called the batch even where it is time, and there one client's rows would change another's answer."""
    bundle, record, signature = subject.bundle, subject.record, subject.entry.signature
    if subject.name in record.options.get(ROWS_APART, {}):
        return "the artifact is for one row at a time, so a request must hold only one"
    cases = ((golden, read_stored(bundle, golden.path)) for golden in record.golden if golden.entry == subject.name)
    golden, case = next((each for each in cases if signature.sizes(each[1].inputs)[_AXIS] > 1), (None, None))
    if golden is None or case is None:
        raise _Unchecked("no golden vector has two rows")
    try:
        runner = open_runner(files_of(bundle, record), subject.name, signature, 1)
    except Exception as error:  # Its runtime or its GPU is missing here.
        raise _Unchecked(first_line(error, 120)) from None
    for rows in (slice(1), slice(-1, None)):
        alone = Case(*({name: array[rows] for name, array in part.items()} for part in (case.inputs, case.outputs)))
        if compare(alone, runner, record, bundle.manifest.gate, golden):
            return "a row's answer depends on the other rows"
    return None
