"""Texts and images in one space: a vector for either, and labels for an image that the model never saw."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.tasks.kinds.classify import hypotheses, listed_labels
from modelport.runtime.tasks.kinds.context import Answer, squashed
from modelport.runtime.tasks.predictor import CHARACTERS_AT_A_TIME, TaskPredictor
from modelport.runtime.tasks.record import TowerSettings
from modelport.runtime.tasks.texts import in_parts

_IMAGE_FILE = re.compile(r".*\.(?:jpe?g|png|webp|bmp|gif|tiff?|avif|ppm|jp2)", re.IGNORECASE)
_UNIT = {"normalize_embeddings": True}


def is_text(item: Any) -> bool:
    """A string names an image if it is a file with an image's suffix, or one word with such a suffix."""
    if not isinstance(item, str):
        return False
    return not (_IMAGE_FILE.fullmatch(item) and (len(item.split()) == 1 or os.path.isfile(item)))  # noqa: PTH113


class TowerPredictor(TaskPredictor):
    """It is the image tower's predictor, and hands texts to `text_tower`."""

    text_tower: TaskPredictor

    def answers(self, items: Sequence[Any], options: Mapping[str, Any]) -> list[Answer]:
        if options.get("candidate_labels") is not None:
            return self._classify(items, options)
        texts = iter(self.text_tower.answers([item for item in items if is_text(item)], options))
        images = iter(super().answers([item for item in items if not is_text(item)], options))
        return [next(texts if is_text(item) else images) for item in items]

    def _classify(self, images: Sequence[Any], options: Mapping[str, Any]) -> list[Answer]:
        if unknown := options.keys() - {"candidate_labels", "hypothesis_template"}:
            raise InputError(f'With candidate_labels, there is no option "{min(unknown)}", only hypothesis_template.')
        labels = listed_labels(options["candidate_labels"])
        captions = hypotheses(options.get("hypothesis_template", "This is a photo of {}."), labels)
        texts: list[Answer] = []
        for part in in_parts(captions, len(labels), CHARACTERS_AT_A_TIME):
            texts += self.text_tower.answers(part, _UNIT)
            if cut := next((each.note for each in texts if each.note), None):
                raise InputError(f"A label {cut.replace('was', 'would be', 1)}. Shorten it.")
        settings, vectors, answers = self.record.towers, np.array([each.value for each in texts]), []
        assert settings is not None
        for image in super().answers(images, _UNIT):
            scores = squashed(settings.scale * (vectors @ image.value) + settings.bias, self.record.squash)
            order = np.argsort(-scores, kind="stable")
            answers.append(Answer([{"score": float(scores[at]), "label": labels[at]} for at in order], image.note))
        return answers

    def as_pipeline_gives(self, values: list[Any], inputs: Any, options: Mapping[str, Any]) -> Any:
        if options.get("candidate_labels") is not None and self.is_several(inputs):
            return values
        return super().as_pipeline_gives(values, inputs, options)


def similarities(texts: Array, images: Array, settings: TowerSettings) -> Tensors:
    """What the source's `forward` gives, from the two towers' vectors."""
    texts, images = (each / np.linalg.norm(each, axis=-1, keepdims=True) for each in (texts, images))
    logits = np.float32(settings.scale) * (images @ texts.T) + np.float32(settings.bias)
    return {"logits_per_image": logits, "logits_per_text": logits.T, "text_embeds": texts, "image_embeds": images}
