"""Answers as JSON."""

import base64
import io
from typing import Any

from pydantic_core import to_json


def json_bytes(data: Any) -> bytes:
    """JSON has no NaN or infinity, which become null."""
    return to_json(data, fallback=_as_plain, inf_nan_mode="null", bytes_mode="base64")


def _as_plain(part: Any) -> Any:
    """An array becomes lists, and a mask a PNG file in base64."""
    if hasattr(part, "tolist"):
        return part.tolist()
    part.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
