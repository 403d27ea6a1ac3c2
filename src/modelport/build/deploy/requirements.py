"""The libraries that serving one bundle takes, pinned to the versions that are installed here."""

from collections.abc import Iterator, Sequence
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from modelport.runtime.bundle.manifest import Manifest
from modelport.runtime.core.errors import require
from modelport.runtime.engines.table import Engine, Need
from modelport.runtime.tasks.record import TOKENIZER, VAD_MODEL

_SERVER = "jinja2 numpy psutil pydantic typer starlette uvicorn httptools prometheus_client"
# Declared, and never imported by a server. With what they bring, they would add 40 MB.
_UNUSED = {("tokenizers", "huggingface-hub"), ("typer", "rich")}


def pinned_requirements(manifest: Manifest, engines: Sequence[Engine]) -> tuple[str, ...]:
    """With all that they use, so that pip need resolve nothing. A build such as +cpu stays: others need more."""
    distributions, pending, pins = metadata.packages_distributions(), list[Requirement](), set[str]()
    for need in _needs(manifest, engines):
        require(need.module, need.extra, "Pinning the server's requirements")
        pending += map(Requirement, distributions.get(need.module, ()))
    seen = set[tuple[str, str]]()
    for wanted in pending:
        name, installed = canonicalize_name(wanted.name), metadata.distribution(wanted.name)
        pins.add(f"{name}=={installed.version}")
        for extra in {"", *wanted.extras} - {extra for other, extra in seen if other == name}:
            seen.add((name, extra))
            declared = map(Requirement, installed.requires or ())
            required = (each for each in declared if (name, canonicalize_name(each.name)) not in _UNUSED)
            pending += [each for each in required if not each.marker or each.marker.evaluate({"extra": extra})]
    return tuple(sorted(pins))


def _needs(manifest: Manifest, engines: Sequence[Engine]) -> Iterator[Need]:
    yield from (Need(module, "serve") for module in _SERVER.split())
    for engine in engines:
        is_plugin = not engine.module.startswith("modelport.")
        yield from engine.needs
        if is_plugin or not engine.needs:
            yield Need(engine.module.partition(".")[0] if is_plugin else engine.name, "serve")
    if f"assets/{TOKENIZER}" in manifest.files:
        yield Need("tokenizers", "text")
    if (task := manifest.task) is None:
        return
    if task.name == "generate":
        yield Need("llguidance", "text")
    if task.medium == "image" or task.tiling:
        yield Need("PIL", "vision")
    if task.medium == "audio":
        yield from (Need("av", "audio"), Need("soxr", "audio"), Need("python_multipart", "serve"))
    if f"assets/{VAD_MODEL}" in manifest.files:
        yield Need("onnxruntime", "audio")
    if task.preprocessing is None or (task.towers and task.towers.text.text is None):
        yield Need("transformers", "hf")
