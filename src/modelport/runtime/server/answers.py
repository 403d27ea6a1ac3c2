"""`/predict` and OpenAI's `/v1/embeddings`: the bundle's task over HTTP."""

import base64
import binascii
import functools
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from starlette.requests import Request
from starlette.responses import Response

from modelport.runtime.core.errors import InputError
from modelport.runtime.server.batcher import Batcher, Waiting
from modelport.runtime.server.bodies import parse, reply
from modelport.runtime.server.fields import refuse_cut, refuse_unread
from modelport.runtime.server.limits import (
    MOST_CHARACTERS,
    MOST_PIXELS,
    MOST_SECONDS,
    Refused,
    ServerLimits,
    check_size,
)
from modelport.runtime.tasks.chat import is_chat
from modelport.runtime.tasks.kinds.context import Answer
from modelport.runtime.tasks.plain import json_bytes
from modelport.runtime.tasks.predictor import TaskPredictor
from modelport.runtime.tasks.texts import as_text

_MOST_NEW_TOKENS = 1024


class PredictBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    inputs: Any
    parameters: dict[str, Any] = {}


class EmbeddingsBody(BaseModel):
    model_config = ConfigDict(extra="allow")

    input: Any
    prompt_name: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


class TaskRoutes:
    def __init__(self, predictor: TaskPredictor | None, name: str, batcher: Batcher, limits: ServerLimits) -> None:
        self._known, self._name, self._batcher, self._limits = predictor, name, batcher, limits

    @property
    def predictor(self) -> TaskPredictor:
        if self._known is None:
            raise Refused(404, f"This model has no task, so it takes only tensors, at /v2/models/{self._name}/infer.")
        return self._known

    async def predict(self, request: Request, body: bytes) -> Response:
        """The body is JSON, or for a model of images or audio the file itself."""
        predictor, options = self.predictor, dict[str, Any]()
        if predictor.record.medium != "text" and not body.lstrip().startswith(b"{"):
            inputs: Any = body
        else:
            given = parse(PredictBody, body)
            inputs, options = given.inputs, given.parameters
        answers = await self.answer(inputs if isinstance(inputs, list) and not is_chat(inputs) else [inputs], options)
        note = predictor.describe_notes(answers)
        outputs = predictor.as_pipeline_gives([each.value for each in answers], inputs, options)
        return reply({"outputs": outputs, "warnings": [note] if note else []})

    async def embeddings(self, request: Request, body: bytes) -> Response:
        if (self.predictor.record.name, self.predictor.record.medium) != ("embed", "text"):
            raise Refused(404, "This model does not embed text. Use /predict.")
        given = parse(EmbeddingsBody, body)
        refuse_unread(given.model_extra or {}, {})
        texts = given.input if isinstance(given.input, list) else [given.input]
        if not texts or not all(isinstance(text, str) for text in texts):
            raise InputError("input must be a text or a list of texts. Token numbers would be another tokenizer's.")
        # OpenAI's vectors have length 1, so its clients rank by the dot product.
        answers = await self.answer(texts, {"normalize_embeddings": True, "prompt_name": given.prompt_name})
        refuse_cut(answers)
        if given.dimensions not in (None, width := len(answers[0].value)):
            raise InputError(f"dimensions is {given.dimensions}, and this model's vectors have {width}. Leave it out.")
        vectors = [each.value for each in answers]
        if given.encoding_format == "base64":
            vectors = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        tokens = sum(each.tokens for each in answers)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return reply({"object": "list", "model": self._name, "data": data, "usage": usage})

    async def models(self, request: Request, body: bytes) -> Response:
        return reply({"object": "list", "data": [{"id": self._name, "object": "model", "created": 0, "owned_by": ""}]})

    async def answer(self, items: Sequence[Any], options: dict[str, Any]) -> list[Answer]:
        labels = options.get("candidate_labels")
        each = labels.count(",") + 1 if isinstance(labels, str) else len(labels) if isinstance(labels, list) else 1
        each *= _largest(options, "num_beams", "num_return_sequences")
        check_size(len(items) * each, self._limits.inputs, "inputs")
        check_size(_largest(options, "max_new_tokens", "max_length"), _MOST_NEW_TOKENS, "new tokens to generate")
        key = json_bytes(options)
        check_size(len(key), MOST_CHARACTERS, "characters of parameters")
        if self.predictor.record.medium == "text":
            items = [item if is_chat(item) else as_text(item) for item in items]
            sizes = (len(json_bytes(item) if is_chat(item) else "".join(item)) for item in items)
            check_size(max(sizes, default=0), MOST_CHARACTERS, "characters in one text")
        else:
            items = [_content(item) for item in items]
        # With company, what a seed draws would depend on it, and a recording could not be dropped by itself.
        joins = "seed" not in options and not self.predictor.tells_times
        answers: list[Answer] = await self._batcher.submit(
            Waiting(functools.partial(self._run, options), key if joins else None, items, len(items) * each)
        )
        return answers

    def _run(self, options: dict[str, Any], requests: Sequence[Sequence[Any]]) -> list[list[Answer]]:
        if self.predictor.record.medium == "text":
            answers = iter(self.predictor.answers([item for items in requests for item in items], options))
        else:
            answers = iter(self._from_files(options, requests))
        return [list(itertools.islice(answers, len(items))) for items in requests]

    def _from_files(self, options: dict[str, Any], requests: Sequence[Sequence[bytes]]) -> list[Answer]:
        """What was sent is saved under names of ours, so it goes through the readers of files and their checks."""
        with tempfile.TemporaryDirectory(prefix="modelport-") as folder:
            paths: list[Path] = []
            for contents in requests:
                own = [Path(folder, f"input {len(paths) + number}") for number in range(1, len(contents) + 1)]
                for path, content in zip(own, contents, strict=True):
                    path.write_bytes(content)
                (_check_images if self.predictor.record.medium == "image" else _check_audio)(own)
                paths += own
            try:
                return self.predictor.answers(paths, options)
            except InputError as error:
                raise InputError(str(error).replace(f"{folder}/", "")) from None


def _largest(options: dict[str, Any], *names: str) -> int:
    more = options.get("generate_kwargs")
    places = (options, more) if isinstance(more, dict) else (options,)
    return max([1, *(value for place in places for name in names if isinstance(value := place.get(name), int))])


def _content(item: Any) -> bytes:
    """A text in a request is never taken for a path or a URL."""
    if isinstance(item, bytes):
        return item
    try:
        return base64.b64decode(item.partition(";base64,")[2] if item.startswith("data:") else item, validate=True)
    except (AttributeError, ValueError, binascii.Error):
        raise InputError("An input must be a file's content in base64. The server opens no path and no URL.") from None


def _check_images(paths: Sequence[Path]) -> None:
    """Check sizes by the headers, since a small file can unpack to a great deal. The reader refuses what has none."""
    from modelport.runtime.media.images import count_pixels

    check_size(max(map(count_pixels, paths), default=0), MOST_PIXELS, "pixels in one image")


def _check_audio(paths: Sequence[Path]) -> None:
    from modelport.runtime.media.audio import count_seconds

    check_size(sum(map(count_seconds, paths)), MOST_SECONDS, "seconds of audio")
