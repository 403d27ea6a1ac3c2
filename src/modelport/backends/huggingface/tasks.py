"""The task of a Hugging Face model, and the pipeline or sentence-transformers class that its users call for it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from modelport.generation.rules import generates
from modelport.sources.source import Source, TaskOffer
from modelport.tasks.processor import ProcessorEncoder
from modelport.tasks.record import Squash, TaskRecord

# By the end of the model's class, which is how transformers itself tells.
_HEADS = {
    "ForSequenceClassification": "classify",
    "ForImageClassification": "classify",
    "ForImageClassificationWithTeacher": "classify",
    "ForAudioClassification": "classify",
    "ForTokenClassification": "entities",
    "ForQuestionAnswering": "answer",
    "ForObjectDetection": "detect",
    "ForSemanticSegmentation": "segment",
    "ForCTC": "transcribe",
    "ForXVector": "embed",
    "WithProjection": "embed",
    "Model": "embed",
}
_PIPELINES = {
    ("classify", "text"): "text-classification",
    ("classify", "image"): "image-classification",
    ("classify", "audio"): "audio-classification",
    ("entities", "text"): "token-classification",
    ("detect", "image"): "object-detection",
    ("segment", "image"): "image-segmentation",
    ("transcribe", "audio"): "automatic-speech-recognition",
}
_KEYWORDS = {"text": "tokenizer", "image": "image_processor", "audio": "feature_extractor"}


def offer_task(
    source: Source, config: Any, head: str, model: Any, location: str, asked: str | None
) -> TaskOffer | None:
    """`head` is the name of the model's class. With no `model` in PyTorch, there is no pipeline to compare with."""
    encoder = source.encoder
    if not isinstance(encoder, ProcessorEncoder):
        return TaskOffer(TaskRecord(asked, "text"), is_asked=True) if asked else None
    medium = encoder.medium
    name = asked or _usual_task(source, config, head, medium)
    if name is None:
        return None
    labels = tuple(encoder.labels) if name != "embed" else ()
    record = TaskRecord(
        name, medium, labels=labels, squash=_squash(name, config), pooled="first" if medium == "image" else "mean"
    )
    offer = functools.partial(TaskOffer, record, is_asked=asked is not None)
    if model is None or generates(source.entries, source.constants):
        return offer()
    if name == "rerank":
        return offer(functools.partial(_cross_encode, location), "CrossEncoder.predict")
    if pipeline := _PIPELINES.get((name, medium)):
        return offer(functools.partial(_run_pipeline, pipeline, model, encoder), f"the {pipeline} pipeline")
    return offer()


def _usual_task(source: Source, config: Any, head: str, medium: str) -> str | None:
    if generates(source.entries, source.constants):
        return "transcribe" if medium == "audio" else "generate"
    if "sentence_embedding" in source.hints:
        return "embed"
    name = next((name for ending, name in _HEADS.items() if head.endswith(ending)), None)
    if name == "embed" and ("LM" in head or config.is_encoder_decoder or hasattr(config, "vision_config")):
        return None
    return "rerank" if (name, medium, config.num_labels) == ("classify", "text", 1) else name


def _squash(name: str, config: Any) -> Squash:
    if name == "rerank":
        settings = getattr(config, "sentence_transformers", None) or {}
        function = settings.get("activation_fn") or getattr(config, "sbert_ce_default_activation_function", None)
        return "none" if str(function).endswith("Identity") else "sigmoid"
    if name != "classify":
        return "softmax"
    if config.problem_type == "regression":
        return "none"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


def _run_pipeline(name: str, model: Any, encoder: ProcessorEncoder, items: Sequence[Any], **options: Any) -> list[Any]:
    import transformers

    parts = {_KEYWORDS[medium]: part for medium, part in encoder.parts.items()}
    pipeline = transformers.pipeline(name, model, device="cpu", **parts)  # type: ignore[call-overload, unused-ignore]
    if name == "token-classification":
        options["aggregation_strategy"] = "simple"
    if "top_k" in options:
        options["top_k"] = model.config.num_labels
    return [pipeline(item, **options) for item in items]


def _cross_encode(location: str, pairs: Sequence[Any]) -> Any:
    import torch
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(location, device="cpu", trust_remote_code=False, model_kwargs={"dtype": torch.float32})
    return model.predict(list(pairs), show_progress_bar=False)
