"""The model file of convert-model, for a model that states its inputs and comes without data."""

from pathlib import Path
from typing import Any

from modelport.recipes.convert_source import conversion


def get_model(arguments: tuple[str, ...], notes: Path) -> Any:
    return conversion(arguments, notes).adapted.model
