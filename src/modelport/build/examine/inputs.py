"""Read samples for a bundle, as they were read for its source."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping

from modelport.build.core.request import SampleFiles
from modelport.build.encoders.encoder import Encoder
from modelport.build.encoders.from_task import TaskEncoder
from modelport.build.encoders.processor import TEXT_RULES, ProcessorEncoder, load_processor
from modelport.build.samples.files import find_files
from modelport.build.samples.gather import cut_audio, from_files, split_label
from modelport.build.samples.read import Sample
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.admission import check_inputs
from modelport.runtime.core.draws import SEED, seeded, without_seed
from modelport.runtime.core.errors import InputError, require
from modelport.runtime.core.forms import CallForm, as_calls
from modelport.runtime.core.nesting import as_positional, flatten_inputs, nest
from modelport.runtime.core.state import fit_state
from modelport.runtime.core.tensors import Tensors, read_case
from modelport.runtime.generation.rules import (
    ENCODER,
    FORWARD,
    IDS,
    IMAGE_EMBEDS,
    IMAGE_ENCODER,
    is_encoder_decoder,
    is_vision_language_model,
)
from modelport.runtime.generation.steppers import forward_inputs
from modelport.runtime.model.load import default_entry
from modelport.runtime.tasks.processor import TextRules


def main_entry(bundle: Bundle, asked: str | None) -> str:
    entries = [name for name, each in bundle.manifest.entries.items() if not (each.form and each.form.variant_of)]
    name = asked or default_entry(entries)
    if name not in entries:
        raise InputError(f"Pick an entry with --entry. The bundle has {', '.join(entries)}.")
    return name


def open_encoder(bundle: Bundle, files: SampleFiles) -> Encoder:
    manifest, task, encoder = bundle.manifest, bundle.manifest.task, Encoder()
    if task and task.preprocessing and find_files(files.path).kind in (task.medium, task.tiling and "image"):
        return TaskEncoder(task, bundle.folder / "assets")
    if "assets/processor" not in manifest.assets:
        encoder.sample_rate = None if files.sample_rate else manifest.constants.get("sample_rate")
    elif find_files(files.path).kind != "arrays":
        require("transformers", "hf", "Turning text, audio or images into this model's inputs")
        processor = load_processor(str(bundle.folder / "assets/processor"))
        return ProcessorEncoder(processor, rules=TextRules(**manifest.constants.get(TEXT_RULES, {})))
    return encoder


def read_inputs(bundle: Bundle, entry: str, files: SampleFiles, encoder: Encoder) -> Iterator[tuple[Sample, Tensors]]:
    """A streaming entry's inputs may lack the state. Its audio is cut into chunks, with one `group` for each file."""
    record, constants = bundle.manifest.entries[entry], bundle.manifest.constants
    signature, state = without_seed(record.signature), set(record.state.values())
    samples: Iterable[Sample] = from_files(files, encoder.sample_rate)
    if state and (rate := files.sample_rate or encoder.sample_rate) and (seconds := constants.get("chunk_seconds")):
        samples = cut_audio(samples, rate, seconds)
    chunk = [name for name in signature.input_names if name not in state]
    for sample in samples:
        data = encoder.encode(sample, signature.input_names, signature)
        if encoder.cut_short:
            raise InputError(f"The model takes only the start of {encoder.cut_short[0]}. Cut it into shorter clips.")
        data, _ = split_label(data, signature.input_names, has_processor=False)
        arrays = as_positional(data) if isinstance(data, Mapping) else (data,)
        names = chunk if arrays and len(arrays) <= len(chunk) else signature.input_names
        inputs = dict(zip(names, arrays, strict=False)) if arrays and len(arrays) <= len(names) else dict(data)
        if entry == FORWARD and IMAGE_EMBEDS in signature.input_names and IDS in inputs:
            inputs = forward_inputs(inputs[IDS], signature) | inputs
        given = tuple(spec for spec in signature.inputs if spec.name in inputs or spec.name not in state)
        try:
            if not (record.form and record.form.parameters):  # Otherwise the call finds which inputs are due.
                check_inputs(inputs, dataclasses.replace(signature, inputs=given))
        except InputError as error:
            raise InputError(f"{sample.name}: {error}") from None
        yield sample, inputs


def timing_inputs(bundle: Bundle, files: SampleFiles, count: int = 8) -> dict[str, list[Tensors]]:
    """Each entry's first few. A decoder's come from the encoder, not from a file, so it keeps its golden inputs."""
    manifest, encoder, found = bundle.manifest, open_encoder(bundle, files), {}
    names = [ENCODER] if is_encoder_decoder(manifest.entries, manifest.constants) else list(manifest.entries)
    if is_vision_language_model(manifest.entries, manifest.constants):
        names = [IMAGE_ENCODER if find_files(files.path).kind == "image" else FORWARD]
    for name in names:
        record = manifest.entries[name]
        initial = read_case(bundle.folder / record.initial_state).inputs if record.initial_state else {}
        form, seed = record.form or CallForm(), seeded(0) if SEED in record.signature.input_names else {}
        given = (inputs for _, inputs in read_inputs(bundle, name, files, encoder))
        if form.parameters:
            given = (flatten_inputs(call) for inputs in given for call in as_calls(form, nest(inputs)))
        calls = (fit_state(initial, record.signature, inputs) | inputs | seed for inputs in given)
        fitting = (inputs for inputs in calls if inputs.keys() == set(record.signature.input_names))
        if some := list(itertools.islice(fitting, count)):
            found[name] = some
    return found
