"""The inputs that `tune` times."""

from pathlib import Path

from modelport.build.core.request import SampleFiles
from modelport.build.examine.inputs import timing_inputs
from modelport.build.tune.tasks import TimedInputs
from modelport.build.verify.stored import StoredGate
from modelport.runtime.bundle.golden import read_stored
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.tensors import Case, Tensors, write_case
from modelport.runtime.generation.rules import ENCODER, FORWARD, IDS, MASK, generates, is_language_model


def choose_inputs(
    bundle: Bundle, stored: StoredGate | None, samples: SampleFiles | None, folder: Path
) -> tuple[tuple[TimedInputs, ...], str]:
    """With what they are, in words. Files are written to `folder`."""
    manifest = bundle.manifest
    if stored and not samples:
        by_entry = tuple(TimedInputs(entry.name, entry.timing, entry.calls) for entry in stored.entries)
        return (TimedInputs(None, (stored.typical,)),) if stored.typical else by_entry, "the stored samples"
    inputs = _golden_inputs(bundle) | (timing_inputs(bundle, samples) if samples else {})
    calls: dict[str | None, list[Tensors]] = dict(inputs.items())
    if inputs and is_language_model(manifest.entries, manifest.constants):
        prompt = inputs[FORWARD][0][IDS][:1]
        calls = {None: [{IDS: prompt, MASK: prompt * 0 + 1}]}
    elif inputs and generates(manifest.entries, manifest.constants):
        calls = {None: inputs[ENCODER][:1]}
    timed = []
    for number, (entry, cases) in enumerate(calls.items()):
        paths = tuple(folder / f"{number}-{place}.npz" for place in range(len(cases)))
        for path, case in zip(paths, cases, strict=True):
            write_case(path, Case(case))
        timed.append(TimedInputs(entry, paths))
    return tuple(timed), "the given samples" if samples else "a golden vector's inputs"


def _golden_inputs(bundle: Bundle) -> dict[str, list[Tensors]]:
    """The same for every artifact, so those of one that takes only some sizes come first."""
    records = sorted(bundle.manifest.artifacts, key=lambda record: "profile" not in record.options)
    paths: dict[str, str] = {}
    for golden in (golden for record in records for golden in record.golden):
        paths.setdefault(golden.entry, golden.path)
    return {entry: [read_stored(bundle, path).inputs] for entry, path in paths.items()}
