"""Run a Hugging Face tokenizer or processor, for a model whose preprocessing modelport cannot do by itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError, first_line, is_installed
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.tasks.audio import as_audio
from modelport.runtime.tasks.images import as_image
from modelport.runtime.tasks.record import Medium
from modelport.runtime.tasks.rows import Row
from modelport.runtime.tasks.texts import as_text

_PARTS = {
    "text": ("tokenizer", "PreTrainedTokenizerBase"),
    "audio": ("feature_extractor", "SequenceFeatureExtractor"),
    "image": ("image_processor", "BaseImageProcessor"),
}
LOADERS = ("AutoProcessor", "AutoFeatureExtractor", "AutoImageProcessor", "AutoTokenizer")
_NEVER_CUT_SECONDS = 5
_ENDING_SECONDS = 0.1
_NO_LIMIT = 1 << 30  # A tokenizer without one says 1e30.


@dataclass(frozen=True)
class TextRules:
    """What is done to a text before it is tokenized."""

    prefix: str = ""
    lower_case: bool = False
    pads_to_limit: bool = False

    def apply(self, text: str) -> str:
        return (self.prefix + text).lower() if self.lower_case else self.prefix + text


def try_loading(kind: str, name: str) -> tuple[Any, Exception | None]:
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        processor = getattr(transformers, kind).from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        return None, error
    # For a folder with no tokenizer files, transformers makes up a tokenizer that knows only special tokens.
    is_tokenizer = isinstance(processor, transformers.PreTrainedTokenizerBase)
    is_made_up = is_tokenizer and not set(processor.get_vocab()) - set(processor.all_special_tokens)
    return None if is_made_up else processor, None


def why_not_loaded(part: str, errors: Sequence[Exception]) -> str:
    """Why the processor did not load. A library that is missing says most."""
    telling = min(errors, key=lambda error: not isinstance(error, ImportError), default=None)
    cause = " ".join(str(telling).split())[:300].rstrip(".") if telling else "some of its files are missing"
    return f"The model's {part} does not load: {cause}."


def parts_of(processor: Any) -> dict[str, Any]:
    """A processor's parts, by the kind of sample that each reads."""
    import transformers

    return {
        kind: part
        for kind, (attribute, base) in _PARTS.items()
        if isinstance(part := getattr(processor, attribute, processor), getattr(transformers, base))
    }


class Processor:
    """`parts` has transformers' object for each medium that it reads."""

    sample_rate: int | None = None
    token_limit: int | None = None

    def __init__(self, processor: Any, max_tokens: int | None = None, rules: TextRules | None = None) -> None:
        self.parts, self.rules, self._most_tokens = parts_of(processor), rules or TextRules(), max_tokens or _NO_LIMIT
        if "audio" in self.parts:
            self.sample_rate = self.parts["audio"].sampling_rate
        if "text" in self.parts:
            self.set_token_limit(self.parts["text"].model_max_length)

    def set_token_limit(self, limit: int) -> None:
        """Set the tokenizer's limit, within what the model has positions for."""
        if (limit := min(limit, self._most_tokens)) < _NO_LIMIT:
            self.token_limit = self.parts["text"].model_max_length = limit

    def run(self, medium: str, data: Any, name: str, declared: Signature | None) -> tuple[Tensors, bool]:
        """The tensors, and whether they leave out the end of an audio clip. `name` is for messages."""
        part, is_cut = self.parts[medium], False
        try:
            if medium == "text":
                texts = data if isinstance(data, tuple) else (data,)
                # A graph may insist on an input that its tokenizer leaves out.
                more: dict[str, Any] = (
                    {"return_token_type_ids": True} if declared and "token_type_ids" in declared.input_names else {}
                )
                if length := self.token_limit if self.rules.pads_to_limit else _fixed_length(declared):
                    more |= {"padding": "max_length", "max_length": length}
                encoded = part(self.rules.apply(texts[0]), *texts[1:], truncation=True, return_tensors="np", **more)
            elif medium == "audio":
                encoded = part(data, sampling_rate=self.sample_rate, return_tensors="np")
                is_cut = self._ignores_ending(data, encoded)
            else:
                encoded = part(data, return_tensors="pt" if hasattr(part, "data_config") else "np")  # timm's.
        except Exception as error:
            raise InputError(f"The model's processor cannot read {name}: {first_line(error)}") from error
        return dict(encoded), is_cut

    def _ignores_ending(self, clip: Array, encoded: Any) -> bool:
        """A processor that cuts a long clip says nothing, but then another ending makes no difference."""
        rate = self.sample_rate or 1
        if len(clip) <= _NEVER_CUT_SECONDS * rate:
            return False
        ending = np.sin(np.arange(int(_ENDING_SECONDS * rate), dtype=np.float32))
        changed = np.concatenate([clip[: -len(ending)], ending])
        other = self.parts["audio"](changed, sampling_rate=rate, return_tensors="np")
        return all(np.array_equal(encoded[name], other[name]) for name in encoded)


def _fixed_length(signature: Signature | None) -> int | None:
    """The one number of tokens that a model takes, if it takes no other."""
    shapes = [spec.shape for spec in signature.inputs if spec.name == "input_ids"] if signature else []
    return next((shape[1] for shape in shapes if len(shape) == 2 and isinstance(shape[1], int)), None)


def open_saved_processor(folder: Path, medium: Medium) -> Processor:
    if not is_installed("transformers"):
        raise InputError(
            "This model's processor is one that only transformers has. Install it: pip install transformers"
        )
    errors = []
    for kind in LOADERS:
        processor, error = try_loading(kind, str(folder))
        if medium in parts_of(processor):
            return Processor(processor)
        errors += [error] if error else []
    raise InputError(f"{why_not_loaded('processor', errors)} Install what it needs, or give arrays.")


class ProcessorReader:
    def __init__(self, processor: Processor, medium: Medium, signature: Signature) -> None:
        self._processor, self._medium, self._signature = processor, medium, signature

    def read(self, items: Sequence[Any]) -> list[Row]:
        return [self._row(item) for item in items]

    def _row(self, item: Any) -> Row:
        origin = None
        if self._medium == "image":
            item = as_image(item)
            origin = item.height, item.width
        else:
            item = as_text(item) if self._medium == "text" else as_audio(item, self._processor.sample_rate or 1)
        encoded, is_cut = self._processor.run(self._medium, item, "an input", self._signature)
        inputs = {name: np.asarray(value) for name, value in encoded.items() if name in self._signature.input_names}
        limit = self._processor.token_limit if self._medium == "text" else None
        note = "was cut to what the model takes" if is_cut else None
        if limit and any(array.shape[1] >= limit for array in inputs.values()) and not self._is_padded(encoded):
            note = f"reaches the model's limit of {limit} tokens, and any more were cut"
        return Row({name: array[0] for name, array in inputs.items()}, origin, note)

    def _is_padded(self, encoded: Tensors) -> bool:
        """The token that pads may also be the one that ends a text."""
        return bool((encoded["input_ids"][0, -2:] == self._processor.parts["text"].pad_token_id).all())
