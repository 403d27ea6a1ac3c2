"""The files that transformers.js reads beside a graph, where they differ from those that transformers saves."""

import json
from pathlib import Path
from typing import Any

from modelport.backends.huggingface.backend import CONFIG
from modelport.runtime.bundle.manifest import Manifest
from modelport.runtime.generation.rules import generates


def why_not(manifest: Manifest) -> str | None:
    """It is then given no config, since it would generate wrongly with a graph that lacks its cache."""
    if generates(manifest.entries, manifest.constants):
        return "transformers.js cannot generate with these graphs, since it expects a cache of another form."
    if f"assets/{CONFIG}" not in manifest.assets or len(manifest.entries) > 1:
        return "transformers.js needs a Hugging Face model's config, which the bundle lacks."
    return None


def add_files(manifest: Manifest, folder: Path, dtype: str) -> None:
    """`folder` has the bundle's assets already. `dtype` is the one to take when the caller names none."""
    files = {CONFIG: _read(folder / "assets" / CONFIG) | {"transformers.js_config": {"dtype": dtype}}}
    if (whole := folder / "processor_config.json").exists():  # It reads only the older file, with one part.
        parts = _read(whole)
        own = parts.get("image_processor") or parts.get("feature_extractor") or {}
        files["preprocessor_config.json"] = own | {"processor_class": parts.get("processor_class")}
    task = manifest.task
    if task and task.name == "transcribe" and task.labels and (folder / "vocab.json").exists():
        files["tokenizer.json"] = _letters_tokenizer(folder)
    for name, content in files.items():
        if not (folder / name).exists():
            (folder / name).write_text(json.dumps(content, indent=2))


def _letters_tokenizer(folder: Path) -> dict[str, Any]:
    """transformers saves a CTC model's tokenizer only as a vocabulary, which transformers.js does not read."""
    config = _read(folder / "tokenizer_config.json")
    blank, space = config.get("pad_token", "<pad>"), config.get("word_delimiter_token", "|")
    return {
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": None,
        "post_processor": None,
        "model": {"vocab": _read(folder / "vocab.json")},
        "decoder": {"type": "CTC", "pad_token": blank, "word_delimiter_token": space, "cleanup": True},
    }


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))
