"""The task of a Hugging Face model, and the pipeline or sentence-transformers class that its users call for it."""

import functools
from collections.abc import Sequence
from typing import Any

from modelport.backends.huggingface import sentences
from modelport.build.encoders.processor import ProcessorEncoder
from modelport.build.sources.sentence_settings import EMBEDDER, EMBEDDING, SentenceSettings
from modelport.build.sources.source import Source, TaskOffer
from modelport.runtime.core.errors import InputError
from modelport.runtime.generation.rules import generates
from modelport.runtime.tasks.record import Squash, TaskRecord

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
_ACTIVATIONS: dict[str, Squash] = {"Identity": "none", "Sigmoid": "sigmoid"}
_KEYWORDS = {"text": "tokenizer", "image": "image_processor", "audio": "feature_extractor"}


def offer_task(
    source: Source,
    config: Any,
    head: str,
    model: Any,
    location: str,
    settings: SentenceSettings | None,
    asked: str | None,
) -> TaskOffer | None:
    """`head` is the name of the model's class. With no `model` in PyTorch, there is no pipeline to compare with."""
    encoder = source.encoder
    if not isinstance(encoder, ProcessorEncoder):
        return TaskOffer(TaskRecord(asked, "text"), is_asked=True) if asked else None
    medium = encoder.medium
    name = asked or _usual_task(source, config, head, medium, settings)
    if name is None:
        return None
    labels = tuple(encoder.labels) if name != "embed" else ()
    if (squash := _squash(name, config, settings)) is None:
        problem = f'The task "{name}" cannot be set up: its scores pass through {_activation(config, settings)}.'
        if asked:
            raise InputError(f"{problem} Apply that in a model file.")
        source.warnings.append(f"{problem} The bundle takes and gives tensors only.")
        return None
    record = TaskRecord(name, medium, labels=labels, squash=squash, pooled="first" if medium == "image" else "mean")
    offer = functools.partial(TaskOffer, record, is_asked=asked is not None)
    if model is None or generates(source.entries, source.constants):
        return offer()
    if name == "rerank":
        return offer(functools.partial(_cross_encode, location), "CrossEncoder.predict")
    if name == "embed" and EMBEDDING in source.hints:
        return offer(functools.partial(sentences.encode, location), "SentenceTransformer.encode")
    if name == "segment" and squash == "sigmoid":  # The pipeline takes the best of the one class.
        return offer()
    if pipeline := _PIPELINES.get((name, medium)):
        return offer(functools.partial(_run_pipeline, pipeline, model, encoder), f"the {pipeline} pipeline")
    return offer()


def _usual_task(source: Source, config: Any, head: str, medium: str, settings: SentenceSettings | None) -> str | None:
    if generates(source.entries, source.constants):
        return "transcribe" if medium == "audio" else "generate"
    if EMBEDDING in source.hints or (settings and settings.kind == EMBEDDER and medium == "text"):
        return "embed"
    name = next((name for ending, name in _HEADS.items() if head.endswith(ending)), None)
    if name == "embed" and ("LM" in head or config.is_encoder_decoder or hasattr(config, "vision_config")):
        return None
    return "rerank" if (name, medium, config.num_labels) == ("classify", "text", 1) else name


def may_be_sentence_model(head: str, config: Any) -> bool:
    """False where the head, or an input other than text, shows that sentence-transformers does not run it."""
    if head.endswith("ForSequenceClassification"):
        return bool(config.num_labels == 1)
    has_task = any(head.endswith(ending) for ending, name in _HEADS.items() if name != "embed")
    generates_text = head.endswith(("ForCausalLM", "LMHeadModel", "Generation", "MTModel", "EncoderDecoderModel"))
    return hasattr(config, "vocab_size") and not has_task and not generates_text


def _activation(config: Any, settings: SentenceSettings | None) -> str:
    """A CrossEncoder's. It has been saved in three places over time."""
    saved = (
        settings and settings.activation,
        (getattr(config, "sentence_transformers", None) or {}).get("activation_fn"),
        getattr(config, "sbert_ce_default_activation_function", None),
    )
    return next((str(each).rpartition(".")[2] for each in saved if each), "Sigmoid")


def _squash(name: str, config: Any, settings: SentenceSettings | None) -> Squash | None:
    if name == "rerank":
        return _ACTIVATIONS.get(_activation(config, settings))
    if name == "segment" and config.num_labels == 1:
        return "sigmoid"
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
