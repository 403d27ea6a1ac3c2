"""`modelport serve`."""

import gc
import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from typer import Option

from modelport.runtime.cli import flags
from modelport.runtime.cli.output import plain_warnings, say, warn
from modelport.runtime.core.errors import InputError, require


def serve(
    bundle: flags.BundlePath,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="With 0, any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="MODELPORT_API_KEY", help="Clients must send it as a bearer token.")
    ] = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="Default: the source's name.")] = None,
    artifact: flags.ArtifactName = None,
    threads: flags.Threads = None,
    max_body_mb: Annotated[float, Option(metavar="MB", min=0.001, help="The largest request.")] = 32,
    max_inputs: Annotated[int, Option(metavar="N", min=1, help="The most texts, files or rows in a request.")] = 2048,
    max_queue: Annotated[int, Option(metavar="N", min=1, help="The most requests in hand at once.")] = 256,
) -> None:
    """Serve a bundle over HTTP: /predict, OpenAI's routes under /v1, and the KServe v2 protocol for tensors."""
    for module in ("starlette", "uvicorn", "prometheus_client"):
        require(module, "serve", "Serving")
    if api_key == "":
        raise InputError("--api-key is empty. Give a key, or leave the flag out.")
    gc.disable()  # Starting makes many objects, and next to no garbage.
    from modelport.runtime.model.load import load

    # Loading mostly copies and hashes files, which leaves the interpreter free to import.
    with ThreadPoolExecutor(1) as importer, plain_warnings():
        importer.map(importlib.import_module, ("uvicorn", "starlette.applications", "prometheus_client", "jinja2"))
        model = load(bundle, artifact, threads)
    from modelport.runtime.bundle.snapshot import snapshot_of
    from modelport.runtime.server.app import listen, make_app, run_app
    from modelport.runtime.server.limits import ServerLimits
    from modelport.runtime.server.middleware import is_loopback
    from modelport.runtime.server.names import model_names

    opened = snapshot_of(model._bundle, model._bundle.artifact(model.artifact), with_golden=True)
    names = model_names(opened, name)
    app = make_app(opened, model, names, ServerLimits(int(max_body_mb * 1e6), max_inputs, max_queue), api_key, host)
    gc.freeze()
    gc.enable()
    with listen(host, port) as listening:
        if api_key is None and not is_loopback(host):
            warn(f"Anyone who can reach {host} can use this model. Add --api-key.")
        address = f"http://{f'[{host}]' if ':' in host else host}:{listening.getsockname()[1]}"

        def announce() -> None:
            say(f"Serving {', '.join(names.values())} ({model.artifact}, {model.task or 'tensors only'}) at {address}")
            sys.stdout.flush()

        run_app(app, listening, announce)
