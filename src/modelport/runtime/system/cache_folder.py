"""Where this machine's cache lies. The build half fills and trims it, and `load` only reads compiled packages there."""

import os
from pathlib import Path

from modelport.runtime.core.digest import digest

STORE_NAME = "modelport-steps"


def cache_root() -> Path:
    """Raises RuntimeError if it would be in a home folder that does not exist."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "modelport"
    return Path(os.environ.get("MODELPORT_CACHE_DIR") or usual).expanduser().absolute()


def cache_entry(key: str) -> Path:
    return cache_root() / STORE_NAME / digest(key)
