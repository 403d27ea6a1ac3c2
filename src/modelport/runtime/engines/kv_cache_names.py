"""What the cached form and the paged form call their files, their inputs and their outputs."""

from pathlib import Path

CACHED_FILE = "{stem}.cached.onnx"
FILLED = "cache_length"  # [1]: the positions of each KV cache that are filled already.
KEPT = "kept"  # Of a language model's new positions, those whose scores are wanted.
WRITTEN = ".written"  # Ends the name of the output for each KV cache. The first output is the scores.

PAGED_FILE = "{stem}.paged.onnx"
POOL = "pool"  # [pages, items]: in each page, the keys and values of all layers.
PAGE_TABLE = "page_table"  # [batch, pages]
LENGTHS = "lengths"  # [batch]: the positions of each row, with the new ones.
PAGE_POSITIONS = 32  # The kernels have the same number.


def cached_path(entry: Path) -> Path:
    return entry.with_name(CACHED_FILE.format(stem=entry.stem))


def paged_path(entry: Path) -> Path:
    return entry.with_name(PAGED_FILE.format(stem=entry.stem))
