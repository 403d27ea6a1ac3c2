"""A model that embeds texts and images in one space, as CLIP and SigLIP do, as two entries."""

import functools
import inspect
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from modelport.backends.huggingface.pruning import without_unused
from modelport.build.core.model import Model
from modelport.build.encoders.processor import ProcessorEncoder
from modelport.build.samples.read import Sample
from modelport.build.sources.source import TaskOffer
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tolerance import compare_exactly
from modelport.runtime.tasks.processor import TextRules
from modelport.runtime.tasks.record import IMAGE_TOWER, TEXT_TOWER, TaskRecord, TowerSettings

TEXT_EMBEDS, IMAGE_EMBEDS, LOGITS = "text_embeds", "image_embeds", "logits_per_image"
_CAPTIONS_PER_IMAGE = 4
_THINGS = """person child dog cat bird horse fish insect flower tree mountain beach river street house kitchen office
car bicycle boat train aircraft meal fruit cup chair computer telephone book map chart painting logo shoe toy clock"""
_CAPTIONS = [
    template.format(thing)
    for thing in _THINGS.split()
    for template in ("{}", "This is a photo of {}.", "a blurry close-up of an old {} in the evening light")
]


class Tower(torch.nn.Module):
    """One of the model's `get_..._features`, under the name that its `forward` gives the result."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, False

    def keep_only_own_parts(self, **inputs: torch.Tensor) -> None:
        self.model = without_unused(self.model, lambda: self(**inputs))

    @staticmethod
    def pooled(features: Any) -> torch.Tensor:
        result: torch.Tensor = features if isinstance(features, torch.Tensor) else features.pooler_output
        return result


class TextTower(Tower):
    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        return {TEXT_EMBEDS: self.pooled(self.model.get_text_features(input_ids, attention_mask=attention_mask))}


class ImageTower(Tower):
    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        return {IMAGE_EMBEDS: self.pooled(self.model.get_image_features(pixel_values))}


class BothTowers(torch.nn.Module):
    """Each text's logit for each image, by which the gate holds the ranking across the towers."""

    def __init__(self, model: Any, scale: float, bias: float) -> None:
        super().__init__()
        self.text, self.image, self.scale, self.bias = TextTower(model), ImageTower(model), scale, bias
        self.training = False

    def forward(
        self, input_ids: torch.Tensor, pixel_values: torch.Tensor, attention_mask: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        masks = {} if attention_mask is None else {"attention_mask": attention_mask}
        texts = torch.nn.functional.normalize(self.text(input_ids, **masks)[TEXT_EMBEDS], dim=-1)
        images = torch.nn.functional.normalize(self.image(pixel_values)[IMAGE_EMBEDS], dim=-1)
        return {LOGITS: self.scale * images @ texts.T + self.bias}


class CaptioningEncoder(ProcessorEncoder):
    """It gives each image some captions to be ranked, the same ones in every run."""

    def encode(self, sample: Sample, parameters: Sequence[str], declared: Signature | None) -> Any:
        if sample.kind == "arrays":
            return sample.data
        if sample.kind != "image":
            raise InputError(f"{sample.name} is {sample.kind}. Give images, or arrays that have both towers' inputs.")
        random = np.random.default_rng(zlib.crc32(sample.data.tobytes()))
        texts = self.tokenized(random.choice(_CAPTIONS, _CAPTIONS_PER_IMAGE, replace=False).tolist())
        return super().encode(sample, parameters, declared) | {k: v for k, v in texts.items() if k in parameters}

    def tokenized(self, texts: list[str]) -> dict[str, Any]:
        padding = "max_length" if self.rules.pads_to_limit else True
        return dict(self.parts["text"](texts, padding=padding, truncation=True, return_tensors="np"))


def has_towers(model: Any) -> bool:
    return all(hasattr(model, name) for name in ("get_text_features", "get_image_features", "logit_scale"))


def as_towers(model: Any, encoder: CaptioningEncoder) -> Model | None:
    """None unless they give the logits of the model's own `forward`, which they then stand for as the reference."""
    bias = getattr(model, "logit_bias", None)
    whole = BothTowers(model, float(model.logit_scale.detach().exp()), 0.0 if bias is None else float(bias.detach()))
    parameters = list(inspect.signature(whole.forward).parameters)
    try:
        with torch.no_grad():
            encoder.rules = TextRules(pads_to_limit=_depends_on_padding(whole.text, encoder, parameters))
            given = encoder.encode(encoder.dummy_samples()[0], list(inspect.signature(model.forward).parameters), None)
            tensors = {name: torch.from_numpy(array) for name, array in given.items()}
            whole.text.keep_only_own_parts(input_ids=tensors["input_ids"])
            whole.image.keep_only_own_parts(pixel_values=tensors["pixel_values"])
            own, ours = model(**tensors)[LOGITS], whole(**{k: v for k, v in tensors.items() if k in parameters})
    except Exception:
        return None
    if compare_exactly(own.numpy(), ours[LOGITS].numpy(), Gate()):
        return None
    return Model({TEXT_TOWER: whole.text, IMAGE_TOWER: whole.image}, whole=whole)


def _depends_on_padding(tower: TextTower, encoder: CaptioningEncoder, parameters: Sequence[str]) -> bool:
    """Such a tower was trained on texts that were all padded to its limit."""
    found = []
    for padding in (False, "max_length"):
        inputs = encoder.parts["text"](_CAPTIONS[1:2], padding=padding, truncation=True, return_tensors="pt")
        found.append(tower(**{name: ids for name, ids in inputs.items() if name in parameters})[TEXT_EMBEDS].numpy())
    return compare_exactly(found[0], found[1], Gate()) is not None


def offer_task(model: Any, whole: BothTowers, encoder: CaptioningEncoder, asked: str | None) -> TaskOffer:
    """A model with a bias was trained to score each pair by itself."""
    if asked not in (None, "embed", "classify"):
        raise InputError('A model of two towers has the task "embed", which also classifies. Leave out --task.')
    text = TaskRecord("embed", "text", (TEXT_EMBEDS,), "input_ids")
    record = TaskRecord(
        "embed",
        "image",
        (IMAGE_EMBEDS,),
        "pixel_values",
        squash="sigmoid" if hasattr(model, "logit_bias") else "softmax",
        towers=TowerSettings(text, whole.scale, whole.bias),
    )
    reference = functools.partial(_classify, model, encoder)
    return TaskOffer(record, reference, "the zero-shot-image-classification pipeline", is_asked=asked is not None)


def _classify(model: Any, encoder: ProcessorEncoder, images: Sequence[Any], **options: Any) -> list[Any]:
    import transformers

    parts = {"tokenizer": encoder.parts["text"], "image_processor": encoder.parts["image"]}
    pipeline = transformers.pipeline("zero-shot-image-classification", model, device="cpu", **parts)  # type: ignore[call-overload, unused-ignore]
    return [pipeline(image, **options) for image in images]
