"""Whether Triton may join several requests into one call."""

from modelport.build.deploy.served import EntryToServe, Served
from modelport.runtime.bundle.open import files_of
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.engines.runner import open_runner
from modelport.runtime.server.batching import (
    BATCH,
    golden_with_two_rows,
    is_for_one_row,
    rows_agree_alone,
    why_no_batch_axis,
)

DEFAULT_MAX_BATCH_SIZE = 32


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
    built = subject.record.options.get("profile", {}).get(subject.name, {}).get(BATCH)
    most: int | None = built[2] if built else subject.entry.signature.axes[BATCH].max
    if asked is not None and most is not None and asked > most:
        raise InputError(f"--max-batch-size is {asked}, but {subject.record.name} takes at most {most}. Lower it.")
    return asked or (most if built and most else min(DEFAULT_MAX_BATCH_SIZE, most or DEFAULT_MAX_BATCH_SIZE)), None


def _shape_obstacle(subject: EntryToServe, served: Served, keeps_state: bool) -> str | None:
    signature, state = subject.entry.signature, subject.entry.state
    inputs = [(spec, served.inputs[spec.name]) for spec in signature.inputs if spec.name in served.inputs]
    outputs = [(spec, served.outputs[spec.name]) for spec in signature.outputs if spec.name in served.outputs]
    if reason := why_no_batch_axis(signature, [spec for spec, _ in (*inputs, *outputs)]):
        return reason
    for ports, carried in ((inputs, state.values()), (outputs, state.keys())):
        for spec, tensor in ports:
            if tensor.dims[0] != -1:
                return f'"{spec.name}" does not lead with the batch axis'
            if keeps_state and spec.name in carried and (not tensor.dims[1:] or -1 in tensor.dims[1:]):
                return f'the state "{spec.name}" has no fixed shape beyond the batch axis'
    return None


class _Unchecked(Exception):
    pass


def _why_not_alone(subject: EntryToServe) -> str | None:
    bundle, record = subject.bundle, subject.record
    if is_for_one_row(record, subject.name):
        return "the artifact is for one row at a time, so a request must hold only one"
    if (golden := golden_with_two_rows(bundle, record, subject.name)) is None:
        raise _Unchecked("no golden vector has two rows")
    try:
        runner = open_runner(files_of(bundle, record), subject.name, subject.entry.signature, 1)
    except Exception as error:  # Its runtime or its GPU is missing here.
        raise _Unchecked(first_line(error, 120)) from None
    return None if rows_agree_alone(bundle, record, golden, runner) else "a row's answer depends on the other rows"
