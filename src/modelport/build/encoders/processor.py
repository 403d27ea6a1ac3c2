"""Turn audio, images and text into inputs with a Hugging Face tokenizer or processor."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.build.encoders.encoder import Encoder
from modelport.build.encoders.hub_files import file_at_hand, find_file
from modelport.build.samples.read import Sample
from modelport.runtime.core.errors import InputError, require
from modelport.runtime.core.signature import Signature
from modelport.runtime.tasks.processor import LOADERS, Processor, TextRules, parts_of, try_loading, why_not_loaded
from modelport.runtime.tasks.record import Medium

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "spiece.model", "sentencepiece.bpe.model", "vocab.txt")
_OTHER_FILES = ("preprocessor_config.json", "processor_config.json")
PROCESSOR_CONFIGS = ("tokenizer_config.json", *_OTHER_FILES)
SENTENCES = (
    "A short one.",
    "The train left the station ten minutes late, and nobody on board seemed to mind.",
    "Is this sentence a question?",
    "After the rain had stopped we walked down to the harbour, bought some fish, and cooked it for everyone at home.",
)


TEXT_RULES = "text_rules"  # The constant of a bundle that holds the fields of TextRules.


def open_processor(name: str) -> tuple[Any, str | None]:
    """The model's processor, or as much of it as loads here, or None; and what went wrong, if anything did."""
    processor = next(filter(None, (try_loading(kind, name)[0] for kind in LOADERS)), None)
    parts = set(parts_of(processor))
    if "text" in parts:
        find_file(name, "tokenizer_config.json")  # Offline, transformers would go on without its settings.
    for what, kinds, files, loaders in (
        ("tokenizer", {"text"}, _TOKENIZER_FILES, LOADERS[3:]),
        ("processor", {"audio", "image"}, _OTHER_FILES, LOADERS[:3]),
    ):
        if not parts & kinds and any(file_at_hand(name, file) for file in files):
            errors = [error for kind in loaders if (error := try_loading(kind, name)[1])]
            return processor, why_not_loaded(what, errors) if errors or not processor else None
    return processor, None


def load_processor(name: str) -> Any:
    processor, problem = open_processor(name)
    if processor is None:
        raise InputError(f"{problem or 'The model has no processor.'} Install what it needs, or give arrays.")
    return processor


class FailedProcessor(Encoder):
    """The model's inputs cannot be made without its processor, so only arrays will do."""

    def __init__(self, problem: str, labels: Sequence[str]) -> None:
        self._problem, self.labels = problem, labels

    def encode(self, sample: Sample, parameters: Sequence[str], declared: Signature | None) -> Any:
        if sample.kind != "arrays":
            raise InputError(f"{self._problem} {sample.name} needs it. Install what it needs, or give arrays.")
        return sample.data

    def dummy_samples(self) -> list[Sample]:
        raise InputError(f"{self._problem} Install what it needs, or give arrays with --samples.")


class ProcessorEncoder(Processor, Encoder):
    """`problem` says why a part of the processor is missing. `location` is the name or folder that it came from."""

    def __init__(
        self,
        processor: Any,
        labels: Sequence[str] = (),
        max_tokens: int | None = None,
        rules: TextRules | None = None,
        problem: str | None = None,
        location: str | None = None,
    ) -> None:
        super().__init__(processor, max_tokens, rules)
        self._processor, self.labels, self.problem, self.location = processor, labels, problem, location

    def encode(self, sample: Sample, parameters: Sequence[str], declared: Signature | None) -> Any:
        if sample.kind == "arrays":
            return sample.data
        if sample.kind not in self.parts and self.problem:
            return FailedProcessor(self.problem, self.labels).encode(sample, parameters, declared)
        if sample.kind not in self.parts:
            raise InputError(f"{sample.name} is {sample.kind}, but this model takes {' or '.join(self.parts)}.")
        encoded, is_cut = self.run(sample.kind, sample.data, sample.name, declared)
        if is_cut:
            self.cut_short = (*self.cut_short, f"{sample.name} ({len(sample.data) / (self.sample_rate or 1):.1f} s)")
        # Some tokenizers give inputs that their model does not take.
        return {name: np.asarray(value) for name, value in encoded.items() if name in parameters}

    def dummy_samples(self) -> list[Sample]:
        random = np.random.default_rng(0)
        if self.sample_rate:
            lengths = [int(seconds * self.sample_rate) for seconds in (1.0, 1.7, 2.3)]
            return [Sample("noise", "audio", random.normal(0, 0.1, n).astype(np.float32)) for n in lengths]
        if "image" in self.parts:
            require("PIL", "vision", "An image model")
            from PIL import Image

            noise = [random.integers(0, 256, (*size, 3), np.uint8) for size in ((256, 256), (240, 320), (300, 260))]
            return [Sample("noise", "image", Image.fromarray(pixels)) for pixels in noise]
        return [Sample("a built-in sentence", "text", sentence) for sentence in SENTENCES]

    def transcribe(self, ids: Sequence[int]) -> str | None:
        return str(self.parts["text"].decode(ids)) if {"audio", "text"} <= set(self.parts) else None

    def decode(self, ids: Sequence[int]) -> str | None:
        return str(self.parts["text"].decode(ids, skip_special_tokens=True)).strip() if "text" in self.parts else None

    @property
    def medium(self) -> Medium:
        """What the model takes. One for audio or images may have a tokenizer too, for what it generates."""
        media: tuple[Medium, ...] = ("audio", "image", "text")
        return next(each for each in media if each in self.parts)

    def save(self, folder: Path) -> None:
        self._processor.save_pretrained(folder)
        if settings := getattr(self._processor, "data_config", None):  # timm's saves nothing, and reads this file.
            folder.mkdir(exist_ok=True)
            (folder / "config.json").write_text(json.dumps({"pretrained_cfg": settings, "num_classes": 0}), "utf-8")
        for file in folder.glob("*config.json"):  # These record the folder that the processor was read from.
            config = json.loads(file.read_text("utf-8"))
            kept = {key: v for key, v in config.items() if not (isinstance(v, str) and Path(v).is_absolute())}
            file.write_text(json.dumps(kept, indent=2, ensure_ascii=False), "utf-8")
