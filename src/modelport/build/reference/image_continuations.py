"""A vision-language model's own answers about images, on which its two entries are tuned and judged together."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.build.encoders.drawings import drawing
from modelport.build.encoders.vision_language import VisionLanguageEncoder
from modelport.build.reference.reference import Continuation, Continuations, Reference, SharedSamples
from modelport.build.reference.store import hash_cases
from modelport.build.samples.read import Sample
from modelport.build.sources.source import Source
from modelport.runtime.core.progress import tell
from modelport.runtime.core.tensors import Array, Case, Tensors, read_case, write_case
from modelport.runtime.generation.generator import read_rules
from modelport.runtime.generation.image_inputs import encoder_inputs
from modelport.runtime.generation.images import PromptImages
from modelport.runtime.generation.rules import (
    FORWARD,
    IDS,
    IMAGE_EMBEDS,
    IMAGE_ENCODER,
    IMAGE_INPUTS,
    LOGITS,
    MASK,
    PIXELS,
    TOKENS,
)
from modelport.runtime.generation.steppers import forward_inputs
from modelport.runtime.tasks.images import as_image

_CHECKED_TOKENS, _JUDGED_TOKENS, _TUNED_TOKENS = 12, 64, 32
_CHECKED = {"an image": [(120, 500)], "two images": [(410, 101), (64, 333)]}  # Such shapes have few tiles.
_DRAWN_SIZE = 240, 500
_FEWEST_HELD, _MOST_HELD, _TUNED = 4, 16, 12  # Images.
_WORK = 60.0  # Nominal seconds, for encoding the hold-out.
_QUESTIONS = (
    "Describe this image in detail.",
    "What is in the foreground, and what is behind it?",
    "Which colours do you see, and where?",
    "Is there any text in it? Read it out, or say what else there is.",
    "Write a caption for it, and then explain that.",
)


class ImageContinuationWriter:
    """It adds to the continuations of text alone, and writes into `folder`."""

    def __init__(self, source: Source, reference: Reference, folder: Path) -> None:
        assert isinstance(source.encoder, VisionLanguageEncoder) and source.reference_generator is not None
        self._encoder, self._generator, self._source = source.encoder, source.reference_generator, source
        self._reference, self._folder, self._numbers = reference, folder, itertools.count(1)
        config = read_rules(reference.constants)[1]
        assert config.images is not None
        self._tokens, self._context = config.images, config.context or 1 << 30

    def for_exact_gate(self, texts: Continuations) -> Continuations:
        checks: list[Continuation] = []
        for label, sizes in _CHECKED.items():
            images = [drawing(seed, *size) for seed, size in enumerate(sizes, len(checks))]
            checks += self._answered(label, images, _QUESTIONS[0], _CHECKED_TOKENS)
        typical = checks[0].path if checks else texts.typical
        return dataclasses.replace(texts, passages=(*texts.passages, *checks), typical=typical)

    def for_lossy_gate(self, texts: Continuations, samples: Iterable[Sample]) -> Continuations:
        """Of few samples, the hold-out takes its share first. Drawings make up for those that are missing."""
        given = _distinct(samples, _MOST_HELD + _TUNED)
        count = min(_MOST_HELD, max(_FEWEST_HELD, len(given) // 2))
        held, tuned = given[:count], given[count:][:_TUNED]
        is_made_up = len(tuned) < _FEWEST_HELD
        held += _drawn(range(len(held), _FEWEST_HELD))
        tuned += _drawn(range(_FEWEST_HELD + len(tuned), 2 * _FEWEST_HELD))
        tiles, calls = zip(*(self._for_tuning(number, image) for number, (_, image) in enumerate(tuned)), strict=True)
        digest = hash_cases(map(read_case, (*tiles, *calls)))
        third = len(tuned) // 3
        return dataclasses.replace(
            texts,
            passages=(*texts.passages, *self._held_out(held)),
            calibration=_alternating(calls[third:], texts.calibration),
            search=_alternating(calls[:third], texts.search),
            digest=texts.digest + digest,
            tiles=SharedSamples(tiles[third:], tiles[:third], digest=digest, is_made_up=is_made_up),
        )

    def _held_out(self, images: Sequence[tuple[str, Any]]) -> list[Continuation]:
        found, work, entry = list[Continuation](), 0.0, self._reference.entry(IMAGE_ENCODER)
        work_per_value = entry.call_work / read_case(entry.golden[0]).inputs[PIXELS].size
        for number, (label, image) in enumerate(images):
            if number >= _FEWEST_HELD and work > _WORK:
                break
            tell(f"held-out image {number + 1}")
            for each in self._answered(label, [image], _QUESTIONS[number % len(_QUESTIONS)], _JUDGED_TOKENS):
                work += work_per_value * read_case(each.path).inputs[PIXELS].size
                found.append(each)
        return found

    def _answered(self, label: str, images: Sequence[Any], question: str, count: int) -> list[Continuation]:
        """None for images that do not fit into the context."""
        inputs = self._encoder.prompt(images, question)
        if (count := min(count, self._context - inputs[IDS].shape[1])) < 1:
            return []
        tokens, scores = self._generator.generate_with_scores(inputs, count)
        kept = {name: inputs[name] for name in (IDS, MASK, *IMAGE_INPUTS) if name in inputs}
        path = self._save(kept, {TOKENS: tokens, LOGITS: scores})
        return [Continuation(path, label, count, has_images=True)]

    def _for_tuning(self, number: int, image: Any) -> tuple[Path, Path]:
        """A call of each entry. Tiles are costly, so the prompt shows just one: in turn the last, and another."""
        tell(f"tuning image {number + 1}")
        inputs = self._encoder.prompt([self._encoder.shrunk(image)], _QUESTIONS[number % len(_QUESTIONS)])
        tiles = encoder_inputs(self._tokens, inputs)
        tile = {PIXELS: tiles[len(tiles) // 3 if number % 2 else -1][None]}
        features = self._source.entries[IMAGE_ENCODER](tile)
        if self._tokens.takes_any_size:
            ids = self._generator.generate(inputs, self._room_after(inputs[IDS]), is_full=True)
            images = PromptImages(lambda _: features, self._tokens, inputs[IDS], inputs)
            spliced = images.inputs_at(np.arange(1), 0, ids.shape[1])
        else:
            ids, embeds = self._with_one_tile(inputs[IDS][0], features[IMAGE_EMBEDS][0])
            ids = self._generator.continue_spliced(ids, embeds, self._room_after(ids))
            spliced = {IMAGE_EMBEDS: np.pad(embeds, [(0, 0), (0, ids.shape[1] - embeds.shape[1]), (0, 0)])}
        call = forward_inputs(ids, self._reference.entry(FORWARD).signature, spliced)
        return self._save(tile, features), self._save(call, {})

    def _room_after(self, ids: Array) -> int:
        return max(1, min(_TUNED_TOKENS, self._context - int(ids.shape[1])))

    def _with_one_tile(self, ids: Array, features: Array) -> tuple[Array, Array]:
        (places,) = np.nonzero(ids == self._tokens.token)
        before, after = ids[: places[0]], ids[places[-1] + 1 :]
        shorter = np.concatenate([before, np.full(len(features), self._tokens.token), after])
        return shorter[None], np.pad(features, [(len(before), len(after)), (0, 0)])[None]

    def _save(self, inputs: Tensors, outputs: Tensors) -> Path:
        write_case(path := self._folder / f"image-{next(self._numbers)}.npz", Case(inputs, outputs))
        return path


def _distinct(samples: Iterable[Sample], most: int) -> list[tuple[str, Any]]:
    images: dict[int, tuple[str, Any]] = {}
    for sample in itertools.islice(samples, 4 * most):
        if len(images) < most:
            image = as_image(sample.data)
            images.setdefault(hash(image.tobytes()), (sample.name, image))
    return list(images.values())


def _drawn(seeds: range) -> list[tuple[str, Any]]:
    return [(f"drawing {seed + 1}", drawing(100 + seed, *_DRAWN_SIZE)) for seed in seeds]


def _alternating(some: Sequence[Path], others: Sequence[Path]) -> tuple[Path, ...]:
    """A step that is short of time reads only the first few."""
    return tuple(path for pair in itertools.zip_longest(some, others) for path in pair if path)
