"""Turn audio, images and text into inputs with a Hugging Face tokenizer or processor."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modelport.build.encoders.encoder import Encoder
from modelport.build.encoders.hub_files import file_at_hand, find_file
from modelport.build.samples.read import Sample
from modelport.runtime.core.errors import InputError, first_line, require
from modelport.runtime.core.signature import Signature
from modelport.runtime.tasks.record import Medium

_PARTS = {
    "text": ("tokenizer", "PreTrainedTokenizerBase"),
    "audio": ("feature_extractor", "SequenceFeatureExtractor"),
    "image": ("image_processor", "BaseImageProcessor"),
}
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "spiece.model", "sentencepiece.bpe.model", "vocab.txt")
_OTHER_FILES = ("preprocessor_config.json", "processor_config.json")
PROCESSOR_CONFIGS = ("tokenizer_config.json", *_OTHER_FILES)
_LOADERS = ("AutoProcessor", "AutoFeatureExtractor", "AutoImageProcessor", "AutoTokenizer")
_NEVER_CUT_SECONDS = 5
_ENDING_SECONDS = 0.1
_NO_LIMIT = 1 << 30  # A tokenizer without one says 1e30.
_SENTENCES = (
    "A short one.",
    "The train left the station ten minutes late, and nobody on board seemed to mind.",
    "Is this sentence a question?",
    "After the rain had stopped we walked down to the harbour, bought some fish, and cooked it for everyone at home.",
)


TEXT_RULES = "text_rules"  # The constant of a bundle that holds the fields of TextRules.


@dataclass(frozen=True)
class TextRules:
    """What is done to a text before it is tokenised."""

    prefix: str = ""
    lower_case: bool = False

    def apply(self, text: str) -> str:
        return (self.prefix + text).lower() if self.lower_case else self.prefix + text


def open_processor(name: str) -> tuple[Any, str | None]:
    """The model's processor, or as much of it as loads here, or None; and what went wrong, if anything did."""
    import transformers

    transformers.logging.set_verbosity_error()
    processor = next(filter(None, (_try_loading(kind, name)[0] for kind in _LOADERS)), None)
    parts = set(_parts_of(processor))
    if "text" in parts:
        find_file(name, "tokenizer_config.json")  # Offline, transformers would go on without its settings.
    for what, kinds, files, loaders in (
        ("tokenizer", {"text"}, _TOKENIZER_FILES, _LOADERS[3:]),
        ("processor", {"audio", "image"}, _OTHER_FILES, _LOADERS[:3]),
    ):
        if not parts & kinds and any(file_at_hand(name, file) for file in files):
            errors = [error for kind in loaders if (error := _try_loading(kind, name)[1])]
            return processor, _failure(what, errors) if errors or not processor else None
    return processor, None


def _try_loading(kind: str, name: str) -> tuple[Any, Exception | None]:
    import transformers

    try:
        processor = getattr(transformers, kind).from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        return None, error
    # For a folder with no tokenizer files, transformers makes up a tokenizer that knows only special tokens.
    is_tokenizer = isinstance(processor, transformers.PreTrainedTokenizerBase)
    is_made_up = is_tokenizer and not set(processor.get_vocab()) - set(processor.all_special_tokens)
    return None if is_made_up else processor, None


def _failure(part: str, errors: Sequence[Exception]) -> str:
    """A library that is missing says most."""
    telling = min(errors, key=lambda error: not isinstance(error, ImportError), default=None)
    cause = " ".join(str(telling).split())[:300].rstrip(".") if telling else "some of its files are missing"
    return f"The model's {part} does not load: {cause}."


def load_processor(name: str) -> Any:
    processor, problem = open_processor(name)
    if processor is None:
        raise InputError(f"{problem or 'The model has no processor.'} Install what it needs, or give arrays.")
    return processor


def _parts_of(processor: Any) -> dict[str, Any]:
    """By the kind of sample that each reads."""
    import transformers

    return {
        kind: part
        for kind, (attribute, base) in _PARTS.items()
        if isinstance(part := getattr(processor, attribute, processor), getattr(transformers, base))
    }


class FailedProcessor(Encoder):
    """The model's inputs cannot be made without its processor, so only arrays will do."""

    def __init__(self, problem: str, labels: Sequence[str]) -> None:
        self._problem, self.labels = problem, labels

    def encode(self, sample: Sample, parameters: Sequence[str], declared: Signature | None) -> Any:
        if sample.kind != "arrays":
            raise InputError(f"{self._problem} {sample.name} needs it. Install what it needs, or give arrays.")
        return sample.data

    def stand_ins(self) -> list[Sample]:
        raise InputError(f"{self._problem} Install what it needs, or give arrays with --samples.")


class ProcessorEncoder(Encoder):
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
        self._processor, self.labels, self.rules, self._problem = processor, labels, rules or TextRules(), problem
        self.parts, self.location, self._most_tokens = _parts_of(processor), location, max_tokens or _NO_LIMIT
        if "audio" in self.parts:
            self.sample_rate = self.parts["audio"].sampling_rate
        if "text" in self.parts:
            self.set_token_limit(self.parts["text"].model_max_length)

    def set_token_limit(self, limit: int) -> None:
        """It stays within what the model has positions for."""
        if (limit := min(limit, self._most_tokens)) < _NO_LIMIT:
            self.token_limit = self.parts["text"].model_max_length = limit

    def encode(self, sample: Sample, parameters: Sequence[str], declared: Signature | None) -> Any:
        if sample.kind == "arrays":
            return sample.data
        if sample.kind not in self.parts and self._problem:
            return FailedProcessor(self._problem, self.labels).encode(sample, parameters, declared)
        if sample.kind not in self.parts:
            raise InputError(f"{sample.name} is {sample.kind}, but this model takes {' or '.join(self.parts)}.")
        part = self.parts[sample.kind]
        try:
            if sample.kind == "text":
                texts = sample.data if isinstance(sample.data, tuple) else (sample.data,)
                # A graph may insist on an input that its tokenizer leaves out.
                more = {"return_token_type_ids": True} if declared and "token_type_ids" in declared.input_names else {}
                encoded = part(self.rules.apply(texts[0]), *texts[1:], truncation=True, return_tensors="np", **more)
            elif sample.kind == "audio":
                encoded = self._hear(sample)
            else:
                encoded = part(sample.data, return_tensors="pt" if hasattr(part, "data_config") else "np")  # timm's.
        except Exception as error:
            raise InputError(f"The model's processor cannot read {sample.name}: {first_line(error)}") from error
        # Some tokenizers give inputs that their model does not take.
        return {name: np.asarray(value) for name, value in encoded.items() if name in parameters}

    def _hear(self, clip: Sample) -> Any:
        """A processor that cuts a long clip says nothing, but then another ending makes no difference."""
        part, rate = self.parts["audio"], self.sample_rate or 1
        encoded = part(clip.data, sampling_rate=rate, return_tensors="np")
        if len(clip.data) > _NEVER_CUT_SECONDS * rate:
            ending = np.sin(np.arange(int(_ENDING_SECONDS * rate), dtype=np.float32))
            other = part(np.concatenate([clip.data[: -len(ending)], ending]), sampling_rate=rate, return_tensors="np")
            if all(np.array_equal(encoded[name], other[name]) for name in encoded):
                self.cut_short = (*self.cut_short, f"{clip.name} ({len(clip.data) / rate:.1f} s)")
        return encoded

    def stand_ins(self) -> list[Sample]:
        random = np.random.default_rng(0)
        if self.sample_rate:
            lengths = [int(seconds * self.sample_rate) for seconds in (1.0, 1.7, 2.3)]
            return [Sample("noise", "audio", random.normal(0, 0.1, n).astype(np.float32)) for n in lengths]
        if "image" in self.parts:
            require("PIL", "vision", "An image model")
            from PIL import Image

            noise = [random.integers(0, 256, (*size, 3), np.uint8) for size in ((256, 256), (240, 320), (300, 260))]
            return [Sample("noise", "image", Image.fromarray(pixels)) for pixels in noise]
        return [Sample("a built-in sentence", "text", sentence) for sentence in _SENTENCES]

    def transcribe(self, ids: Sequence[int]) -> str | None:
        return str(self.parts["text"].decode(ids)) if {"audio", "text"} <= set(self.parts) else None

    def decode(self, ids: Sequence[int]) -> str | None:
        return str(self.parts["text"].decode(ids, skip_special_tokens=True)).strip() if "text" in self.parts else None

    @property
    def medium(self) -> Medium:
        """What the model takes. One that hears or sees may have a tokenizer too, for what it writes."""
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
