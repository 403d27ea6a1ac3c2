"""Read samples for a bundle, as they were read for its source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from modelport.bundle.open import Bundle
from modelport.core.admission import check_inputs
from modelport.core.errors import InputError, require
from modelport.core.nesting import as_positional
from modelport.core.request import SampleFiles
from modelport.core.tensors import Tensors
from modelport.samples.encode import Encoder
from modelport.samples.gather import from_files, split_label
from modelport.samples.processor import ProcessorEncoder, load_processor


def main_entry(bundle: Bundle, asked: str | None) -> str:
    entries = list(bundle.manifest.entries)
    name = asked or (entries[0] if len(entries) == 1 or entries[0] == "serving_default" else "forward")
    if name not in entries:
        raise InputError(f"Pick an entry with --entry. The bundle has {', '.join(entries)}.")
    return name


def read_inputs(bundle: Bundle, entry: str, files: SampleFiles) -> Iterator[tuple[str, Tensors]]:
    signature = bundle.manifest.entries[entry].signature
    names, encoder = signature.input_names, Encoder()
    if "assets/processor" in bundle.manifest.assets:
        from modelport.samples.files import find_files

        if find_files(files.path).kind != "arrays":
            require("transformers", "hf", "Turning text, audio or images into this model's inputs")
            encoder = ProcessorEncoder(load_processor(str(bundle.folder / "assets/processor")))
    elif not files.sample_rate:
        encoder.sample_rate = bundle.manifest.constants.get("sample_rate")
    for sample in from_files(files, encoder):
        data, _ = split_label(encoder.encode(sample, names, signature), names, has_processor=False)
        arrays = as_positional(data) if isinstance(data, Mapping) else (data,)
        inputs = dict(zip(names, arrays, strict=False)) if arrays and len(arrays) <= len(names) else dict(data)
        try:
            check_inputs(inputs, signature)
        except InputError as error:
            raise InputError(f"{sample.name}: {error}") from None
        yield sample.name, inputs
