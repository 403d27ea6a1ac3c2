"""The server's routes, and running it."""

import signal
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, ProcessCollector, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.errors import InputError
from modelport.runtime.model.entries import LoadedEntry
from modelport.runtime.model.load import LoadedModel, open_predictor
from modelport.runtime.server.answers import TaskRoutes
from modelport.runtime.server.batcher import Batcher
from modelport.runtime.server.batching import most_joined_rows
from modelport.runtime.server.bodies import reply
from modelport.runtime.server.completions import CompletionRoutes
from modelport.runtime.server.kserve import ServedEntry, TensorRoutes
from modelport.runtime.server.limits import ServerLimits
from modelport.runtime.server.middleware import Middleware, is_loopback, refusal
from modelport.runtime.server.transcripts import TranscriptRoute

_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)


def make_app(
    bundle: Bundle, model: LoadedModel, names: dict[str, str], limits: ServerLimits, key: str | None, host: str
) -> Starlette:
    """`names` has each entry's name as a model."""
    record, registry = bundle.artifact(model.artifact), CollectorRegistry()
    ProcessCollector(registry=registry)
    sizes = Histogram("modelport_batch_size", "Inputs in a call of the model.", buckets=_BATCH_SIZES, registry=registry)
    batcher = Batcher(record.options.get("streams", 1), sizes.observe)
    middleware = Middleware(limits, key, is_loopback(host), registry)
    entries = {}
    for entry, name in names.items():  # The protocol has no lists, so each variant is a model of tensors.
        call = LoadedEntry(model._runners, entry, writes_back=False)
        entries[name] = ServedEntry(call, most_joined_rows(bundle, record, entry, model._runners[entry], call))
    tensors = TensorRoutes(entries, batcher, limits)
    predictor = open_predictor(model) if model.task else None
    task = TaskRoutes(predictor, next(iter(entries)), batcher, limits)
    completions = CompletionRoutes(predictor, next(iter(entries)), batcher, limits)

    async def health(request: Request, body: bytes) -> Response:
        return reply({"live": True, "ready": True})

    async def metrics(request: Request, body: bytes) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    def not_routed(request: Request, error: Any) -> Response:
        openai = ", ".join(path for path in posts if path.startswith("/v1/"))
        known = f"POST /predict, {openai} or /v2/models/NAME/infer, or GET /health or /metrics"
        return refusal(request, error.status_code, f"{error.detail}. Use {known}.")

    gets = {"/metrics": metrics, "/v1/models": task.models, "/v2": tensors.server}
    posts = {"/predict": task.predict, "/v1/embeddings": task.embeddings}
    posts |= {"/v1/chat/completions": completions.chat, "/v1/completions": completions.completions}
    posts["/v1/audio/transcriptions"] = TranscriptRoute(task).transcriptions
    for start in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        gets |= {start: tensors.metadata, f"{start}/ready": tensors.ready}
        posts[f"{start}/infer"] = tensors.infer
    routes = [Route(path, middleware.guard(path, handler), methods=["POST"]) for path, handler in posts.items()]
    routes += [Route(path, middleware.guard(path, handler)) for path, handler in gets.items()]
    # A load balancer's probe has no key.
    health_paths = "/health", "/v2/health/live", "/v2/health/ready"
    routes += [Route(path, middleware.guard(path, health, needs_key=False)) for path in health_paths]
    return Starlette(routes=routes, exception_handlers={HTTPException: not_routed})


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another --host or --port."
        ) from None


def run_app(app: Starlette, listening: socket.socket, on_start: Callable[[], None]) -> None:
    """Serve until SIGTERM or SIGINT, then take no new request and finish those in hand."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", access_log=False, lifespan="off", ws="none"))
    for number in (signal.SIGTERM, signal.SIGINT):  # Uvicorn raises the signal again once it is done.
        signal.signal(number, server.handle_exit)
    # A reply's header and body are written apart, and the body would otherwise wait 40 ms for an acknowledgement.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    on_start()
    server.run([listening])
