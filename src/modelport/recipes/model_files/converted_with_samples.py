"""The model file of convert-model, with the data of its dataloader or of --samples."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelport.recipes.convert_source import conversion
from modelport.recipes.model_files.converted import get_model

__all__ = ["get_model", "get_samples"]


def get_samples(arguments: tuple[str, ...], notes: Path) -> Iterator[Any]:
    return conversion(arguments, notes).samples()
