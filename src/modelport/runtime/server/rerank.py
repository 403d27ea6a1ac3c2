"""Reranking, as the clients of Cohere and of text-embeddings-inference ask for it."""

import secrets
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from modelport.runtime.core.errors import InputError
from modelport.runtime.server.answers import TaskRoutes
from modelport.runtime.server.bodies import parse
from modelport.runtime.server.fields import refuse_cut, refuse_unread
from modelport.runtime.server.models import Models
from modelport.runtime.server.responses import reply
from modelport.runtime.tasks.kinds.context import Answer, squashed

_COHERE_IDLE = {"rank_fields": ([], ["text"]), "max_chunks_per_doc": (1,)}


class CohereBody(BaseModel):
    model_config = ConfigDict(extra="allow")

    query: str
    documents: Annotated[list[Any], Field(min_length=1)]
    model: Any = None
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: int | None = None
    priority: Any = None  # It concerns speed, and never the answer.


class TeiBody(BaseModel):
    model_config = ConfigDict(extra="allow")

    query: str
    texts: Annotated[list[str], Field(min_length=1, fail_fast=True)]
    model: Any = None
    raw_scores: bool | None = None
    return_text: bool | None = None
    truncate: bool | None = None
    truncation_direction: str | None = None


class RerankRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models

    async def cohere(self, request: Request, body: bytes) -> Response:
        """A long document is cut, as it is there, and `meta` says so."""
        given = await parse(CohereBody, body)
        task = self._models.choose(given.model, "rerank", "text", "rerank")
        refuse_unread(given.model_extra or {}, _COHERE_IDLE)
        limit = task.predictor.record.text and task.predictor.record.text.limit
        if given.max_tokens_per_doc is not None and not (limit and given.max_tokens_per_doc >= limit):
            raise InputError("max_tokens_per_doc is under this model's own limit, where it cuts. Leave it out.")
        texts = [each.get("text") if isinstance(each, dict) else each for each in given.documents]
        if not all(isinstance(text, str) for text in texts):
            raise InputError('Each of the documents must be a text, or have one as its "text".')
        answers, ranking = await _ranked(task, given.query, texts, is_raw=False)
        results = [{"index": index, "relevance_score": score} for index, score in ranking[: given.top_n]]
        for each, (index, _) in zip(results if given.return_documents else (), ranking, strict=False):
            each["document"] = {"text": texts[index]}  # type: ignore[assignment]
        note = task.predictor.describe_notes(answers)
        return reply({"id": secrets.token_hex(16), "results": results, "meta": {"warnings": [note] if note else []}})

    async def tei(self, request: Request, body: bytes) -> Response:
        given = await parse(TeiBody, body)
        task = self._models.choose(given.model, "rerank", "text", "rerank")
        side = "left" if task.predictor.record.text and task.predictor.record.text.cuts_start else "right"
        direction = {"truncation_direction": given.truncation_direction if given.truncate else None}
        refuse_unread((given.model_extra or {}) | direction, {"truncation_direction": (side, side.title())})
        answers, ranking = await _ranked(task, given.query, given.texts, bool(given.raw_scores))
        if not given.truncate:
            refuse_cut(answers, 'send "truncate": true')
        results: list[dict[str, Any]] = [{"index": index, "score": score} for index, score in ranking]
        return reply(
            [each | {"text": given.texts[each["index"]]} for each in results] if given.return_text else results
        )


async def _ranked(
    task: TaskRoutes, query: str, texts: list[Any], is_raw: bool
) -> tuple[list[Answer], list[tuple[int, float]]]:
    """The best first. Both kinds of client expect scores from 0 to 1, whatever the model's own activation."""
    answers = await task.answer([(query, text) for text in texts], {"raw_scores": True})
    logits = np.array([each.value for each in answers], np.float64)
    scores = logits if is_raw else squashed(logits, "sigmoid")
    return answers, [(int(index), float(scores[index])) for index in np.argsort(-logits, kind="stable")]
