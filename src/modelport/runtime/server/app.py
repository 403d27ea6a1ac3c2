"""The server's routes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, ProcessCollector, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from modelport.runtime.bundle.open import Bundle
from modelport.runtime.model.entries import LoadedEntry
from modelport.runtime.model.load import LoadedModel, open_predictor
from modelport.runtime.server.answers import TaskRoutes
from modelport.runtime.server.batching import most_joined_rows
from modelport.runtime.server.completions import CompletionRoutes
from modelport.runtime.server.kserve import TensorRoutes
from modelport.runtime.server.limits import Refused, ServerLimits
from modelport.runtime.server.middleware import Access, Endpoint, Middleware
from modelport.runtime.server.models import Models
from modelport.runtime.server.names import model_names
from modelport.runtime.server.predictions import PredictionRoutes
from modelport.runtime.server.refusals import refusal
from modelport.runtime.server.rerank import RerankRoutes
from modelport.runtime.server.responses import reply
from modelport.runtime.server.scheduler import Scheduler
from modelport.runtime.server.tensor_calls import ServedEntry
from modelport.runtime.server.transcripts import TranscriptRoute

_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class ServedBundle:
    """`bundle` is a snapshot with the golden vectors."""

    name: str
    bundle: Bundle
    model: LoadedModel


def make_app(served: Sequence[ServedBundle], limits: ServerLimits, access: Access) -> ASGIApp:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    sizes = Histogram("modelport_batch_size", "Inputs in a call of the model.", buckets=_BATCH_SIZES, registry=registry)
    streams = min(each.model._runners.record.options.get("streams", 1) for each in served)
    middleware = Middleware(limits, access, Scheduler(streams), registry)
    tensors = TensorRoutes(
        {name: entry for each in served for name, entry in _entries(each).items()}, limits, sizes.observe
    )
    models = _models(served, limits, sizes.observe)
    predictions, completions, rerank = PredictionRoutes(models), CompletionRoutes(models), RerankRoutes(models)

    async def health(request: Request, body: bytes) -> Response:
        return reply({"live": True, "ready": True})

    async def metrics(request: Request, body: bytes) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    def not_routed(request: Request, error: Any) -> Response:
        openai = ", ".join(path for path in posts if path.startswith("/v1/"))
        known = f"POST /predict, {openai} or /v2/models/NAME/infer, or GET /health or /metrics"
        return refusal(Refused(error.status_code, f"{error.detail}. Use {known}."), request.scope["path"])

    gets = {"/metrics": metrics, "/v2": tensors.server}
    gets |= {"/v1/models": models.listing, "/v1/models/{name:path}": models.retrieve}
    posts = {"/predict": predictions.predict, "/v1/embeddings": predictions.embeddings}
    posts |= {"/v1/chat/completions": completions.chat, "/v1/completions": completions.completions}
    posts |= {"/v1/rerank": rerank.cohere, "/v2/rerank": rerank.cohere, "/rerank": rerank.tei}
    posts["/v1/audio/transcriptions"] = TranscriptRoute(models).transcriptions
    for start in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        gets |= {start: tensors.metadata, f"{start}/ready": tensors.ready}
        posts[f"{start}/infer"] = tensors.infer
    # A load balancer's probe has no key.
    health_paths = "/health", "/v2/health/live", "/v2/health/ready"
    routes = [Route(path, Endpoint(middleware, path, handler), methods=["POST"]) for path, handler in posts.items()]
    routes += [Route(path, Endpoint(middleware, path, handler), methods=["GET"]) for path, handler in gets.items()]
    routes += [Route(path, Endpoint(middleware, path, health, False), methods=["GET"]) for path in health_paths]
    app = Starlette(routes=routes, exception_handlers={HTTPException: not_routed})
    if not access.origins:
        return app
    exposed = "Retry-After", "Inference-Header-Content-Length"
    return CORSMiddleware(app, list(access.origins), ("GET", "POST"), ["*"], expose_headers=exposed)


def _entries(served: ServedBundle) -> dict[str, ServedEntry]:
    """The protocol has no lists, so each variant is a model of tensors."""
    runners, entries = served.model._runners, {}
    for entry, name in model_names(served.bundle, served.name).items():
        call = LoadedEntry(runners, entry, writes_back=False)
        entries[name] = ServedEntry(call, most_joined_rows(served.bundle, runners.record, entry, runners[entry], call))
    return entries


def _models(served: Sequence[ServedBundle], limits: ServerLimits, note_size: Callable[[float], None]) -> Models:
    """A bundle also answers to its source's name, if no other has that source."""
    tasks = {
        each.name: TaskRoutes(open_predictor(each.model) if each.model.task else None, each.name, limits, note_size)
        for each in served
    }
    sources = [each.bundle.manifest.source.removeprefix("hf:") for each in served]
    for source, each in zip(sources, served, strict=True):
        if sources.count(source) == 1:
            tasks.setdefault(source, tasks[each.name])
    return Models(tasks)
