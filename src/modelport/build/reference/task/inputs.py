"""The made-up inputs that a task is tried on, beside the user's samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.runtime.tasks.record import Medium, TaskRecord

_SENTENCES = (
    "Ada Lovelace wrote to Charles Babbage in London about the Analytical Engine of the Royal Society.",
    "What a dull film.",
    "Jürgen didn't like the CAFÉ in São Paulo ☃, or its 3.5 stars!",
)
_QUESTION = "Who wrote to whom?"
_IMAGES = ((203, 310), (333, 250), (97, 97), (140, 601))
_SECONDS = (1.3, 0.7)
_SAYING_ALL: dict[str, dict[str, Any]] = {"detect": {"threshold": 0.0}, "classify": {"top_k": None}}


def _image(height: int, width: int) -> Any:
    """Blotches of colour with sharp edges, which show a shift of one pixel, or another filter."""
    from PIL import Image

    cells = np.random.default_rng(height).integers(0, 256, (height // 9, width // 9, 3), np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.NEAREST)


def _audio(seconds: float, rate: int) -> Any:
    time = np.arange(int(seconds * rate)) / rate
    hiss = np.random.default_rng(len(time)).normal(0.01, 0.02, len(time))
    return (0.3 * np.sin(2 * np.pi * 300 * time * (1 + time)) + hiss).astype(np.float32)


def awkward_inputs(medium: Medium, rate: int | None) -> list[Any]:
    if medium == "image":
        return [_image(*size) for size in _IMAGES]
    if medium == "audio":
        return [_audio(seconds, rate or 16000) for seconds in _SECONDS]
    endless = " ".join(_SENTENCES) * 60
    return [*_SENTENCES, "  Spaces\tand\nlines ", endless, (_QUESTION, _SENTENCES[0]), (_QUESTION, endless)]


def inputs_to_answer(record: TaskRecord, samples: Sequence[Any], rate: int | None) -> tuple[list[Any], dict[str, Any]]:
    """A few short inputs, since each takes a call of the source; and options under which no answer is empty."""
    options = dict(_SAYING_ALL.get(record.name, {}))
    if record.embedding and (prompts := record.embedding.prompts) and record.embedding.takes_prompts:
        options["prompt_name"] = max(prompts, key=lambda name: len(prompts[name]))
    if record.medium == "text":
        takes_pairs = record.name in ("rerank", "answer")
        own = [each for each in samples if isinstance(each, tuple) == takes_pairs and len("".join(each)) < 400]
        return [*own[:2], *((_QUESTION, each) if takes_pairs else each for each in _SENTENCES)], options
    if record.medium == "image":
        first = samples[0] if samples else _image(*_IMAGES[0])
        return [first, first.rotate(180)], options
    audio = min(samples, key=len)[: 3 * (rate or 16000)] if samples else _audio(_SECONDS[0], rate or 16000)
    return [audio, audio[::-1].copy()], options
