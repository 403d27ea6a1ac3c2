"""A vector for each text, image or audio clip."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.tasks.kinds.context import Answer, TaskContext, check_count
from modelport.runtime.tasks.pooling import embedding_of, normalized
from modelport.runtime.tasks.record import EmbeddingSettings, TaskRecord
from modelport.runtime.tasks.rows import Row
from modelport.runtime.tasks.texts import TextReader, as_text, with_prefix


def embed(
    context: TaskContext,
    items: Sequence[Any],
    normalize_embeddings: bool = False,
    prompt_name: str | None = None,
    prompt: str | None = None,
    truncate_dim: int | None = None,
) -> list[Answer]:
    check_count("truncate_dim", truncate_dim)
    record, chosen = context.record, _chosen_prompt(context.record, prompt_name, prompt)
    settings = record.embedding or EmbeddingSettings()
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
        if normalize_embeddings or settings.normalizes:
            vector = normalized(vector)
        return Answer(np.array(vector, np.float32), row.note, length)

    return context.batches.run(_read(context, items, chosen), finish)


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


def _read(context: TaskContext, items: Sequence[Any], prompt: str | None) -> list[Row]:
    if prompt is None:
        return context.reader.read(items)
    if isinstance(context.reader, TextReader):
        return context.reader.read(items, prefix=prompt)
    return context.reader.read([with_prefix(prompt, as_text(item)) for item in items])


def _truncated(vector: Array, settings: EmbeddingSettings, asked: int | None) -> Array:
    is_cut_in_graph = not settings.pooling and len(vector) == settings.width
    if is_cut_in_graph and asked and asked > len(vector):
        raise InputError(f"truncate_dim is {asked}, and this model's graph gives {len(vector)} values. Give no more.")
    return vector[: asked or settings.width]
