"""What the cached form calls its file, its inputs and its outputs."""

from pathlib import Path

CACHED_FILE = "{stem}.cached.onnx"
FILLED = "cache_length"  # [1]: the positions of each KV cache that are filled already.
KEPT = "kept"  # Of a language model's new positions, those whose scores are wanted.
WRITTEN = ".written"  # Ends the name of the output for each KV cache. The first output is the scores.


def cached_path(entry: Path) -> Path:
    return entry.with_name(CACHED_FILE.format(stem=entry.stem))
