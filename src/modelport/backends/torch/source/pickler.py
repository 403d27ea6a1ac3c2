"""Carry a caller's own module to a worker. torch.save streams the weights, where pickle would hold a second copy."""

from pathlib import Path
from typing import Any

import torch


def save(value: Any, path: Path) -> None:
    torch.save(value, path)


def load(path: Path) -> Any:
    return torch.load(path, weights_only=False)
