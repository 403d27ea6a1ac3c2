"""`modelport serve`."""

import gc
import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from typer import Argument, Option

from modelport.runtime.cli import flags
from modelport.runtime.cli.output import plain_warnings, say, warn
from modelport.runtime.core.errors import InputError, require

_MACHINE_SHARE = 4  # By default, the budget is one part in so many of the memory.
_PROMPT_CACHE_SHARE = 8  # And language models' prompt caches have one part in so many of that.


def serve(
    bundles: Annotated[list[Path], Argument(metavar="BUNDLE...", help="One or more bundles.", show_default=False)],
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="With 0, any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="MODELPORT_API_KEY", help="Clients must send it as a bearer token.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Web pages from there may call the server. Repeat for more.")
    ] = None,
    name: Annotated[
        list[str] | None, Option("--name", metavar="NAME", help="One for each bundle. Default: the source's name.")
    ] = None,
    artifact: flags.ArtifactName = None,
    threads: flags.Threads = None,
    device: flags.Device = None,
    memory_mb: Annotated[
        int | None, Option(metavar="MB", min=16, help="For all requests together. Default: a quarter of the memory.")
    ] = None,
    max_body_mb: Annotated[float, Option(metavar="MB", min=0.001, help="The largest request.")] = 32,
    max_inputs: Annotated[int, Option(metavar="N", min=1, help="The most texts, files or rows in a request.")] = 2048,
    max_audio_seconds: Annotated[int, Option(metavar="S", min=1, help="The most audio in a request.")] = 600,
    max_queue: Annotated[int, Option(metavar="N", min=1, help="The most requests in hand at once.")] = 256,
) -> None:
    """Serve bundles over HTTP: /predict, OpenAI's routes under /v1, reranking, and KServe v2 for tensors."""
    for module in ("starlette", "uvicorn", "httptools", "prometheus_client"):
        require(module, "serve", "Serving")
    if api_key == "":
        raise InputError("--api-key is empty. Give a key, or leave the flag out.")
    if name and len(name) != len(bundles):
        raise InputError(f"There are {len(bundles)} bundles and {len(name)} names. Give --name once for each.")
    origins = [_as_origin(each, has_key=api_key is not None) for each in allow_origin or ()]
    gc.disable()  # Starting makes many objects, and next to no garbage.
    from modelport.runtime.model.load import load

    # Loading mostly copies and hashes files, which leaves the interpreter free to import.
    with ThreadPoolExecutor(1) as importer, plain_warnings():
        importer.map(importlib.import_module, ("uvicorn", "starlette.applications", "prometheus_client", "jinja2"))
        models = [load(bundle, artifact, threads, device) for bundle in bundles]
    from modelport.runtime.bundle.snapshot import snapshot_of
    from modelport.runtime.generation.rules import is_language_model
    from modelport.runtime.rpc.memory import default_memory_limit
    from modelport.runtime.server.app import ServedBundle, make_app
    from modelport.runtime.server.connections import listen, run_app
    from modelport.runtime.server.limits import ServerLimits
    from modelport.runtime.server.middleware import Access, is_loopback
    from modelport.runtime.server.names import bundle_names, model_names

    budget_mb = memory_mb or default_memory_limit() // _MACHINE_SHARE // 1_000_000
    language_models = [model for model in models if is_language_model(model.entries, model.constants)]
    cache_mb = budget_mb / _PROMPT_CACHE_SHARE if language_models else 0
    for model in language_models:
        model.prompt_cache_mb = cache_mb / len(language_models)
    opened = [snapshot_of(each._bundle, each._bundle.artifact(each.artifact), with_golden=True) for each in models]
    served = list(map(ServedBundle, bundle_names(opened, name or ()), opened, models))
    memory_bytes = int((budget_mb - cache_mb) * 1e6)
    limits = ServerLimits(int(max_body_mb * 1e6), max_inputs, max_queue, max_audio_seconds, memory_bytes)
    app = make_app(served, limits, Access(api_key, is_loopback(host), origins))
    gc.freeze()
    gc.enable()
    with listen(host, port) as listening:
        if api_key is None and not is_loopback(host):
            warn(f"Anyone who can reach {host} can use this model. Add --api-key.")
        address = f"http://{f'[{host}]' if ':' in host else host}:{listening.getsockname()[1]}"
        described = [
            f"{', '.join(model_names(each.bundle, each.name).values())} "
            f"({each.model.artifact}, {each.model.task or 'tensors only'})"
            for each in served
        ]

        def announce() -> None:
            say(f"Serving {', '.join(described)}, with {budget_mb:,} MB for requests, at {address}")
            sys.stdout.flush()

        run_app(app, listening, announce)


def _as_origin(given: str, has_key: bool) -> str:
    """As a browser sends it: in small letters, with no path and no default port."""
    if given == "*":
        if not has_key:
            raise InputError(
                '--allow-origin "*" lets any web page call the server. Add --api-key, or name the origins.'
            )
        return given
    parts = urlsplit(given.lower().replace("[", "").replace("]", ""))
    if not (parts.scheme and parts.netloc) or parts.path.strip("/") or parts.query or "*" in given:
        raise InputError(f'--allow-origin "{given}" is no origin. Give one such as https://app.example.com.')
    return given.lower().rstrip("/").removesuffix({"http": ":80", "https": ":443"}.get(parts.scheme, ""))
