"""Turn a trained model into the fastest deployable artifact that is checked to give the same answers."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from modelport.runtime import VERSION as _VERSION
from modelport.runtime.core.errors import InputError, ModelportError, VerificationError

if _TYPE_CHECKING:
    from modelport.build.api import export, optimize
    from modelport.build.core.model import Model
    from modelport.build.core.report import Report
    from modelport.latency.predictor import LatencyPredictor
    from modelport.runtime.model.load import load

__all__ = [
    "InputError",
    "LatencyPredictor",
    "Model",
    "ModelportError",
    "Report",
    "VerificationError",
    "export",
    "load",
    "optimize",
]
__version__ = _VERSION

# Imported on first use, so that `--help` is quick and `load` brings in no exporter.
_HOMES = {
    "export": "build.api",
    "optimize": "build.api",
    "load": "runtime.model.load",
    "Model": "build.core.model",
    "Report": "build.core.report",
    "LatencyPredictor": "latency.predictor",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'modelport' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"modelport.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
