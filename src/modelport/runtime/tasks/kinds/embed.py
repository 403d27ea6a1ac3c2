"""A vector for each text, image or audio clip."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.tasks.kinds.context import Answer, TaskContext, check_count
from modelport.runtime.tasks.multi_vector import expanded, kept_vectors
from modelport.runtime.tasks.pooling import embedding_of, normalized
from modelport.runtime.tasks.record import EmbeddingSettings, TaskRecord, TextRole
from modelport.runtime.tasks.rows import Row
from modelport.runtime.tasks.texts import TextReader, as_text, with_prefix

# The names of the prompts that encode_query and encode_document choose.
_ROLES: dict[str, TextRole] = {"query": "query", "document": "document", "passage": "document", "corpus": "document"}


def embed(
    context: TaskContext,
    items: Sequence[Any],
    normalize_embeddings: bool = False,
    prompt_name: str | None = None,
    prompt: str | None = None,
    truncate_dim: int | None = None,
    max_active_dims: int | None = None,
) -> list[Answer]:
    check_count("truncate_dim", truncate_dim)
    record, chosen = context.record, _chosen_prompt(context.record, prompt_name, prompt)
    settings = record.embedding or EmbeddingSettings()
    role = _ROLES.get(prompt_name or "")
    check_count("max_active_dims", max_active_dims)
    if max_active_dims and settings.active_dims is None:
        raise InputError("Only a sparse encoder takes max_active_dims. Leave it out.")
    if truncate_dim and settings.active_dims is not None:
        raise InputError("A sparse encoder takes no truncate_dim. Give max_active_dims.")
    rows = _read(context, items, chosen, settings.token_limits.get(role) if role else None)
    if settings.multi_vector:
        return _by_token(context, rows, role, truncate_dim or settings.width, normalize_embeddings)
    is_in_graph = chosen == settings.default_prompt or not settings.skips_prompt
    is_in_graph &= (truncate_dim or 0) <= (settings.width or np.inf)
    pools = bool(settings.pooling) and not (settings.states and is_in_graph)
    skipped = context.texts.count_prompt_tokens(chosen) if chosen and pools and settings.skips_prompt else 0

    def finish(row: Row, outputs: Tensors) -> Answer:
        output = outputs[settings.states if pools and settings.states else record.outputs[0]]
        length = len(row.inputs[record.feeds]) if record.medium == "text" else 0
        if pools:
            vector = embedding_of(output[: length or None], skipped, settings, context.embedding_weights)
        elif output.ndim == 2:
            vector = output[0] if record.pooled == "first" else output[: length or None].mean(0)
        else:
            vector = output.reshape(-1)
        vector = _truncated(vector, settings, truncate_dim)
        if active := max_active_dims or settings.active_dims:
            vector = _largest(vector, active)
        if normalize_embeddings or settings.normalizes:
            vector = normalized(vector)
        return Answer(np.array(vector, np.float32), row.note, length)

    return context.batches.run(rows, finish)


def _by_token(
    context: TaskContext, rows: list[Row], role: TextRole | None, width: int | None, normalizes: bool
) -> list[Answer]:
    record = context.record
    settings = record.embedding.multi_vector if record.embedding else None
    assert settings is not None

    def finish(row: Row, outputs: Tensors) -> Answer:
        ids = row.inputs[record.feeds]
        vectors = kept_vectors(outputs[record.outputs[0]], ids, role, settings)[:, :width]
        if normalizes or width:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return Answer(np.array(vectors, np.float32), row.note, len(ids))

    return context.batches.run(
        [expanded(row, record.feeds, settings) if role == "query" else row for row in rows], finish
    )


def _largest(vector: Array, count: int) -> Array:
    kept = np.argsort(-np.abs(vector), kind="stable")[:count]
    result = np.zeros_like(vector)
    result[kept] = vector[kept]
    return result


def _chosen_prompt(record: TaskRecord, name: Any, prompt: Any) -> str | None:
    """None leaves the text to the reader's own preprocessing."""
    settings = record.embedding
    if name is None and prompt is None:
        return settings.default_prompt if settings and record.medium == "text" else None
    if record.medium != "text":
        raise InputError("Only a model that embeds text takes a prompt. Leave it out.")
    if settings is None:
        raise InputError("This bundle was built without its model's prompts. Build it again.")
    if name is not None and prompt is not None:
        raise InputError("Both prompt and prompt_name were given. Leave one out.")
    if prompt is None and not (isinstance(name, str) and name in settings.prompts):
        known = f"Choose from {', '.join(settings.prompts)}" if settings.prompts else "It names none"
        raise InputError(f"The model has no prompt named {reprlib.repr(name)}. {known}, or give the text as prompt.")
    chosen = settings.prompts[name] if prompt is None else prompt
    if not isinstance(chosen, str):
        raise InputError(f"prompt is {reprlib.repr(chosen)}. Give a text.")
    if not settings.takes_prompts and chosen != settings.default_prompt:
        raise InputError("This model's graph leaves its default prompt out of the pooling, and can take no other.")
    return chosen


def _read(context: TaskContext, items: Sequence[Any], prompt: str | None, limit: int | None) -> list[Row]:
    if prompt is None:
        return context.reader.read(items)
    if isinstance(context.reader, TextReader):
        return context.reader.read(items, prefix=prompt, limit=limit)
    return context.reader.read([with_prefix(prompt, as_text(item)) for item in items])


def _truncated(vector: Array, settings: EmbeddingSettings, asked: int | None) -> Array:
    is_cut_in_graph = not settings.pooling and len(vector) == settings.width
    if is_cut_in_graph and asked and asked > len(vector):
        raise InputError(f"truncate_dim is {asked}, and this model's graph gives {len(vector)} values. Give no more.")
    return vector[: asked or settings.width]
