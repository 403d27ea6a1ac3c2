"""Follow the sentence-transformers files that lie beside a model's tokenizer, whatever the model was loaded from.

Where the model's own outputs lack what its modules do, `predict` does it, by settings that are held to those modules.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.build.encoders.processor import ProcessorEncoder
from modelport.build.reference.task.outputs import outputs_for, token_states
from modelport.build.sources.sentence_settings import EMBEDDER, EMBEDDING, SentenceSettings, read_sentence_settings
from modelport.runtime.core.errors import InputError, first_line, require
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.core.tolerance import compare_exactly
from modelport.runtime.tasks.pooling import embedding_of
from modelport.runtime.tasks.processor import TextRules
from modelport.runtime.tasks.record import EmbeddingLayer, EmbeddingSettings, TaskRecord

_ACTIVATIONS: dict[str, tuple[EmbeddingLayer, ...]] = {"Identity": (), "Tanh": ("tanh",), "ReLU": ("relu",)}
_TRIED_TOKENS, _TRIED_PROMPT = 7, 2
_WAY_OUT = 'Use its PyTorch weights, or describe the task with its "pooling"'


def with_sentence_modules(
    record: TaskRecord, encoder: ProcessorEncoder, signature: Signature, has_modules: bool
) -> TaskRecord:
    """For an embedder or a reranker of text. The encoder takes on the model's limit and default prompt.

    A source that `has_modules` runs them itself, as `encode` does by default.
    """
    if record.name == "rerank":
        settings = read_sentence_settings(encoder.location) if encoder.location else None
        if settings and settings.kind != EMBEDDER:
            if settings.modules:
                raise InputError(f"its scores pass through further modules ({settings.module_names})")
            _prepare_text(encoder, settings)
        return record
    output = next(spec for spec in signature.outputs if spec.name == outputs_for(record, signature)[0])
    is_pooled = len(output.shape) != 3
    is_own = record.embedding is not None or (is_pooled and output.name != EMBEDDING)
    if is_own or not encoder.location or not (settings := read_sentence_settings(encoder.location)):
        plain = record.embedding or EmbeddingSettings()
        return dataclasses.replace(record, embedding=dataclasses.replace(plain, default_prompt=encoder.rules.prefix))
    if settings.kind != EMBEDDER:
        raise InputError(f"it is a {settings.kind}, whose modules ({settings.module_names}) give no single vector")
    _prepare_text(encoder, settings)
    modules = _load_modules(encoder.location, settings)
    skips = any(not getattr(module, "include_prompt", True) for module in modules)
    embedding = EmbeddingSettings(settings.prompts, settings.default_prompt, skips, settings.width)
    if not (has_modules and is_pooled):
        _check_transformer(settings)
        if skips or not is_pooled:  # A graph that was exported elsewhere does not know where a prompt ends.
            embedding = _with_modules(embedding, modules)
    elif (skips or settings.width) and (states := token_states(signature)):
        with contextlib.suppress(InputError):  # Other prompts and widths are then refused.
            embedding = dataclasses.replace(_with_modules(embedding, modules), states=states)
    return dataclasses.replace(record, embedding=embedding)


def layer_weights(location: str) -> Tensors:
    settings = read_sentence_settings(location)
    assert settings is not None
    return _describe(_load_modules(location, settings)[1:])[1]


def _prepare_text(encoder: ProcessorEncoder, settings: SentenceSettings) -> None:
    encoder.rules = TextRules(settings.default_prompt, bool(settings.transformer.get("do_lower_case")))
    if limit := settings.transformer.get("max_seq_length"):
        encoder.set_token_limit(limit)


def _check_transformer(settings: SentenceSettings) -> None:
    own = settings.transformer
    changed = [name for name in ("processing_kwargs", "query_expansion") if own.get(name)]
    changed += ["modality_config"] * ("message" in (own.get("modality_config") or ()))
    if changed:
        raise InputError(f'its text is prepared by "{changed[0]}" in sentence_bert_config.json. {_WAY_OUT}')


def _load_modules(location: str, settings: SentenceSettings) -> list[Any]:
    require("sentence_transformers", "hf", "A sentence-transformers model")
    from sentence_transformers.util import import_from_string

    modules = []
    for kind, folder in settings.modules:
        if not kind.startswith("sentence_transformers."):
            raise InputError(f"its module {kind} is code of its own, which is never run. {_WAY_OUT}")
        try:
            modules.append(import_from_string(kind).load(location, subfolder=folder).float().eval())
        except Exception as error:
            raise InputError(f"its module {folder} does not load ({first_line(error, 120)}). Copy it again") from error
    return modules


def _with_modules(embedding: EmbeddingSettings, modules: Sequence[Any]) -> EmbeddingSettings:
    import torch

    if not modules or type(modules[0]).__name__ != "Pooling":
        raise InputError(f"its modules do not begin with pooling. {_WAY_OUT}")
    mode = modules[0].pooling_mode
    modes: Any = (mode,) if isinstance(mode, str) else tuple(mode)
    layers, weights = _describe(modules[1:])
    embedding = dataclasses.replace(embedding, pooling=modes, layers=layers)
    states = np.random.default_rng(0).standard_normal((_TRIED_TOKENS, modules[0].embedding_dimension), np.float32)
    features = {
        "token_embeddings": torch.from_numpy(states)[None],
        "attention_mask": torch.ones(1, _TRIED_TOKENS, dtype=torch.int64),
        "prompt_length": _TRIED_PROMPT,
    }
    with torch.no_grad():
        expected = torch.nn.Sequential(*modules)(features)[EMBEDDING][0].numpy()
    got = embedding_of(states, _TRIED_PROMPT if embedding.skips_prompt else 0, embedding, weights)
    if compare_exactly(expected, got.astype(np.float32), Gate()):
        raise InputError(f"its modules have settings that modelport does not follow. {_WAY_OUT}")
    return embedding


def _describe(modules: Sequence[Any]) -> tuple[tuple[EmbeddingLayer, ...], Tensors]:
    """Describe the modules that follow the pooling."""
    layers: list[EmbeddingLayer] = []
    weights: Tensors = {}
    for module in modules:
        kind, activation = type(module).__name__, type(getattr(module, "activation_function", None)).__name__
        if kind == "Normalize":
            layers.append("normalize")
        elif kind == "Dense" and activation in _ACTIVATIONS:
            weight, bias = module.linear.weight.detach(), module.linear.bias
            weights[f"{len(layers)}.weight"] = weight.numpy()
            weights[f"{len(layers)}.bias"] = (weight.new_zeros(len(weight)) if bias is None else bias.detach()).numpy()
            layers += ["linear", *_ACTIVATIONS[activation]]
        elif kind != "Dropout":
            raise InputError(f"modelport cannot apply its {kind} module outside the model. {_WAY_OUT}")
    return tuple(layers), weights
