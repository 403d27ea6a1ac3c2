"""`/predict`, and OpenAI's `/v1/embeddings`."""

import base64
import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from starlette.requests import Request
from starlette.responses import Response

from modelport.runtime.core.errors import InputError
from modelport.runtime.server.bodies import parse
from modelport.runtime.server.fields import refuse_cut, refuse_unread
from modelport.runtime.server.models import Models
from modelport.runtime.server.responses import reply
from modelport.runtime.server.ticket import TICKET
from modelport.runtime.tasks.chat import is_chat

_OBJECT = re.compile(rb"\s{0,4096}\{")
_FEW_VECTORS = 16


class PredictBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    inputs: Any
    parameters: dict[str, Any] = {}
    model: str | None = None


class EmbeddingsBody(BaseModel):
    model_config = ConfigDict(extra="allow")

    input: Any
    model: Any = None
    prompt_name: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


class PredictionRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models

    async def predict(self, request: Request, body: bytes) -> Response:
        """The body is JSON, or for a model of images or audio the file itself."""
        name, options = request.query_params.get("model"), dict[str, Any]()
        if _OBJECT.match(body) or self._models.choose(name).predictor.record.medium == "text":
            given = await parse(PredictBody, body)
            inputs, options, name = given.inputs, given.parameters, given.model or name
        else:
            inputs = body
        task = self._models.choose(name)
        answers = await task.answer(inputs if isinstance(inputs, list) and not is_chat(inputs) else [inputs], options)
        note = task.predictor.describe_notes(answers)
        outputs = task.predictor.as_pipeline_gives([each.value for each in answers], inputs, options)
        return reply({"outputs": outputs, "warnings": [note] if note else []})

    async def embeddings(self, request: Request, body: bytes) -> Response:
        given = await parse(EmbeddingsBody, body)
        task = self._models.choose(given.model, "embed", "text", "embed text")
        if (settings := task.predictor.record.embedding) and settings.multi_vector:
            raise InputError("This model gives a vector for each token, which this route cannot hold. Use /predict.")
        refuse_unread(given.model_extra or {}, {})
        texts = given.input if isinstance(given.input, list) else [given.input]
        if not texts or not all(isinstance(text, str) for text in texts):
            raise InputError("input must be a text or a list of texts. Token numbers would be another tokenizer's.")
        if given.dimensions is not None and given.dimensions < 1:
            raise InputError("dimensions must be 1 or more.")
        # OpenAI's vectors have length 1, so its clients rank by the dot product.
        is_sparse = settings is not None and not settings.is_dense  # Its scores are dot products as they stand.
        options = {
            "normalize_embeddings": not is_sparse,
            "prompt_name": given.prompt_name,
            "truncate_dim": given.dimensions,
        }
        answers = await task.answer(texts, options, are_texts=True)
        refuse_cut(answers)
        if given.dimensions not in (None, width := len(answers[0].value)):
            raise InputError(f"dimensions is more than the {width} that this model's vectors have. Give no more.")

        def in_base64() -> list[Any]:
            return [base64.b64encode(each.value.astype("<f4").tobytes()).decode() for each in answers]

        vectors = [each.value for each in answers]
        if given.encoding_format == "base64":
            vectors = in_base64() if len(answers) <= _FEW_VECTORS else await TICKET.get().run(in_base64)
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        tokens = sum(each.tokens for each in answers)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return reply({"object": "list", "model": task.name, "data": data, "usage": usage})
