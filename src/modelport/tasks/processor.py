"""Turn audio, images and text into inputs with a Hugging Face tokenizer or processor."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.core.errors import InputError, first_line, require
from modelport.core.signature import Signature
from modelport.samples.read import Sample
from modelport.tasks.encode import Encoder

_PARTS = {
    "text": ("tokenizer", "PreTrainedTokenizerBase"),
    "audio": ("feature_extractor", "SequenceFeatureExtractor"),
    "image": ("image_processor", "BaseImageProcessor"),
}
_SENTENCES = (
    "A short one.",
    "The train left the station ten minutes late, and nobody on board seemed to mind.",
    "Is this sentence a question?",
    "After the rain had stopped we walked down to the harbour, bought some fish, and cooked it for everyone at home.",
)


def load_processor(name: str) -> Any:
    """None if the model has no processor that loads here."""
    import transformers

    transformers.logging.set_verbosity_error()
    for kind in ("AutoProcessor", "AutoFeatureExtractor", "AutoImageProcessor"):
        try:
            processor = getattr(transformers, kind).from_pretrained(name, trust_remote_code=False)
        except Exception:
            continue
        # For a folder with no tokenizer files, transformers makes up a tokenizer that knows only special tokens.
        if not isinstance(processor, transformers.PreTrainedTokenizerBase) or set(processor.get_vocab()) - set(
            processor.all_special_tokens
        ):
            return processor
    return None


class ProcessorEncoder(Encoder):
    def __init__(self, processor: Any, labels: Sequence[str] = (), max_tokens: int | None = None) -> None:
        import transformers

        self._processor, self.labels = processor, labels
        self._parts = {
            kind: part
            for kind, (attribute, base) in _PARTS.items()
            if isinstance(part := getattr(processor, attribute, processor), getattr(transformers, base))
        }
        if "audio" in self._parts:
            self.sample_rate = self._parts["audio"].sampling_rate
        if max_tokens and "text" in self._parts:
            self._parts["text"].model_max_length = min(self._parts["text"].model_max_length, max_tokens)

    def encode(self, sample: Sample, parameters: Sequence[str], declared: Signature | None) -> Any:
        if sample.kind == "arrays":
            return sample.data
        if sample.kind not in self._parts:
            raise InputError(f"{sample.name} is {sample.kind}, but this model takes {' or '.join(self._parts)}.")
        part = self._parts[sample.kind]
        try:
            if sample.kind == "text":
                texts = sample.data if isinstance(sample.data, tuple) else (sample.data,)
                encoded = part(*texts, truncation=True, return_tensors="np")
            elif sample.kind == "audio":
                encoded = part(sample.data, sampling_rate=self.sample_rate, return_tensors="np")
            else:
                encoded = part(sample.data, return_tensors="np")
        except Exception as error:
            raise InputError(f"The model's processor cannot read {sample.name}: {first_line(error)}") from error
        # Some tokenizers give inputs that their model does not take.
        return {name: np.asarray(value) for name, value in encoded.items() if name in parameters}

    def stand_ins(self) -> list[Sample]:
        random = np.random.default_rng(0)
        if self.sample_rate:
            lengths = [int(seconds * self.sample_rate) for seconds in (1.0, 1.7, 2.3)]
            return [Sample("noise", "audio", random.normal(0, 0.1, n).astype(np.float32)) for n in lengths]
        if "image" in self._parts:
            require("PIL", "vision", "An image model")
            from PIL import Image

            noise = [random.integers(0, 256, (*size, 3), np.uint8) for size in ((256, 256), (240, 320), (300, 260))]
            return [Sample("noise", "image", Image.fromarray(pixels)) for pixels in noise]
        return [Sample("a built-in sentence", "text", sentence) for sentence in _SENTENCES]

    def transcribe(self, ids: Sequence[int]) -> str | None:
        return str(self._parts["text"].decode(ids)) if {"audio", "text"} <= set(self._parts) else None

    def decode(self, ids: Sequence[int]) -> str | None:
        return str(self._parts["text"].decode(ids, skip_special_tokens=True)).strip() if "text" in self._parts else None

    def save(self, folder: Path) -> None:
        self._processor.save_pretrained(folder)
        for file in folder.glob("*config.json"):  # These record the folder that the processor was read from.
            config = json.loads(file.read_text("utf-8"))
            kept = {key: v for key, v in config.items() if not (isinstance(v, str) and Path(v).is_absolute())}
            file.write_text(json.dumps(kept, indent=2, ensure_ascii=False), "utf-8")
