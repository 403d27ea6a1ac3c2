"""sentence-transformers' sparse and late-interaction encoders. Their further modules run in the graph."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from modelport.backends.huggingface.sentences import encoder_for, load_reference
from modelport.build.encoders.processor import ProcessorEncoder
from modelport.build.sources.sentence_settings import EMBEDDING, MULTI_VECTOR, SPARSE, SentenceSettings
from modelport.runtime.core.errors import InputError
from modelport.runtime.tasks.record import EmbeddingSettings, MultiVectorSettings, TaskRecord

TOKEN_EMBEDDINGS = "token_embeddings"
_MASK = "MultiVectorMask"


def retriever_kind(settings: SentenceSettings | None, config: Any) -> str | None:
    """The class that runs it. PyLate and the first ColBERT saved their models in ways of their own."""
    if "HF_ColBERT" in (config.architectures or ()) or (settings and settings.kind in (MULTI_VECTOR, "ColBERT")):
        return MULTI_VECTOR
    return SPARSE if settings and settings.kind == SPARSE else None


class RetrieverModules(torch.nn.Module):
    """The modules after the transformer. The mask of a late-interaction model is left to `predict`."""

    def __init__(self, reference: Any, output: str) -> None:
        super().__init__()
        self.steps = torch.nn.Sequential(*(each for each in list(reference)[1:] if type(each).__name__ != _MASK))
        self.output = output
        self.reads = "logits" if reference[0].transformer_task == "fill-mask" else "last_hidden_state"
        for step in self.steps:
            if getattr(step, "chunk_size", None):  # It only saves memory, in a loop that a trace would freeze.
                step.chunk_size = None  # type: ignore[assignment]
        self.eval()

    def forward(self, features: dict[str, Any], outputs: Any) -> dict[str, torch.Tensor]:
        return {self.output: self.steps(features | {TOKEN_EMBEDDINGS: outputs[self.reads]})[self.output]}


def open_retriever(name: str, kind: str) -> tuple[Any, ProcessorEncoder, TaskRecord]:
    """The library's own transformer, which from now on returns only the embeddings; its encoder; and its task."""
    reference = load_reference(name, kind)
    if type(reference[0]).__name__ not in ("Transformer", "MLMTransformer"):
        raise InputError(f"This {kind} begins with a {type(reference[0]).__name__}. Build it in a model file.")
    model, output = reference[0].auto_model, EMBEDDING if kind == SPARSE else TOKEN_EMBEDDINGS
    model.retriever_modules = RetrieverModules(reference, output)
    model.register_forward_hook(_with_modules, with_kwargs=True)
    encoder = encoder_for(reference, name)
    record = TaskRecord("embed", "text", (output,), embedding=_settings(reference, kind, encoder))
    return model, encoder, record


def _with_modules(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> Any:
    given = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    features = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    return model.retriever_modules(features, outputs)


def _settings(reference: Any, kind: str, encoder: ProcessorEncoder) -> EmbeddingSettings:
    first, expansion = reference[0], getattr(reference[0], "query_expansion", None) or {}
    lengths = {"query": first.query_length, "document": first.document_length}
    if expansion.get("strategy") == "fixed":
        lengths["query"] = expansion["length"]
    limits: Any = {role: length for role, length in lengths.items() if length}
    prompts = {key: text or "" for key, text in reference.prompts.items()}
    if kind == SPARSE:
        active = reference.max_active_dims or 0
        return EmbeddingSettings(prompts, encoder.rules.prefix, token_limits=limits, active_dims=active)
    tokenizer, mask = reference.tokenizer, next((each for each in reference if type(each).__name__ == _MASK), None)
    named = expansion.get("token") and tokenizer.convert_tokens_to_ids(expansion["token"])
    skipped = getattr(mask, "_skiplist_ids", None)
    multi_vector = MultiVectorSettings(
        expansion.get("length", 0),
        next((each for each in (named, tokenizer.mask_token_id, tokenizer.eos_token_id) if each is not None), 0),
        expansion.get("attend", False),
        () if skipped is None else tuple(skipped.tolist()),
        tuple(getattr(mask, "skiplist_tasks", ())),
        tuple(getattr(mask, "keep_only_token_ids", None) or ()),
    )
    width = reference.truncate_dim
    return EmbeddingSettings(prompts, encoder.rules.prefix, width=width, token_limits=limits, multi_vector=multi_vector)


def encode(name: str, kind: str, texts: Sequence[str], prompt_name: str | None = None) -> list[Any]:
    reference = load_reference(name, kind)
    call = {"query": reference.encode_query, "document": reference.encode_document}.get(prompt_name or "")
    found = (call or reference.encode)(list(texts), prompt_name=prompt_name, show_progress_bar=False)
    return [np.asarray(each.to_dense()) for each in found]
