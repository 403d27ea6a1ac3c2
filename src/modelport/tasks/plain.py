"""The parts of an answer that JSON has no form for."""

from __future__ import annotations

import base64
import io
from typing import Any


def as_plain(part: Any) -> Any:
    """An array becomes lists, and a mask a PNG file in base64."""
    if hasattr(part, "tolist"):
        return part.tolist()
    part.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
