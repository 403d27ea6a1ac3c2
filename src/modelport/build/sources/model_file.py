"""A user's model file: import it, turn its functions' parameters into flags, and call them."""

import contextlib
import importlib.machinery
import importlib.util
import inspect
import random
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.build.sources.flags import flag_of, parse_flags
from modelport.runtime.core.errors import InputError, first_line, install_hint

_EXTRAS = {
    "torch": "torch",
    "transformers": "hf",
    "tensorflow": "tensorflow",
    "keras": "tensorflow",
    "paddle": "paddle",
}
RECEIVER = "get_serving_input_receiver_fn"  # It states an Estimator's inputs.


class ModelFile:
    def __init__(self, path: Path, function: str, returns: str = "the model") -> None:
        self.path, self.function = path, function
        self._location = str(path.resolve())
        name = f"_model_file_{path.stem}" if path.stem in sys.modules or not path.stem.isidentifier() else path.stem
        loader = importlib.machinery.SourceFileLoader(name, self._location)
        spec = importlib.util.spec_from_file_location(name, self._location, loader=loader)
        assert spec is not None
        self._module = sys.modules[name] = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(path.resolve().parent))  # It may import its neighbours, as a script can.
        with self.blame("importing it"):
            loader.exec_module(self._module)
        if not self.has(function):
            raise InputError(f"{path} has no function {function}. Define {function}(), which returns {returns}.")

    def has(self, name: str) -> bool:
        return callable(getattr(self._module, name, None))

    def parse(self, flags: Sequence[str], params: Mapping[str, Any], shared: Mapping[str, Any] = {}) -> dict[str, Any]:
        """The values of the parameters, from `--name value` flags and from Python.

        `shared` are modelport's own options, which also go to a parameter of their name.
        """
        known: dict[str, inspect.Parameter] = {}
        open_ended = False
        for name in filter(self.has, (self.function, "get_samples", "get_metric", "get_task", RECEIVER)):
            for parameter in self.parameters(name):
                open_ended |= parameter.kind is parameter.VAR_KEYWORD
                if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                    known.setdefault(parameter.name, parameter)
        values = dict(params) | parse_flags(flags, known)
        for name in values:
            if name not in known and not open_ended:
                offered = ", ".join(map(flag_of, known)) or "no parameters"
                raise InputError(f"Unknown option {flag_of(name)}. {self.path.name} takes {offered}.")
        return {name: value for name, value in shared.items() if name in known} | values

    def call(self, name: str, values: Mapping[str, Any]) -> Any:
        parameters = self.parameters(name)
        for parameter in parameters:
            named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if named and parameter.default is parameter.empty and parameter.name not in values:
                raise InputError(f"{self.path.name}: {name} needs {flag_of(parameter.name)}. Add that option.")
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            values = {parameter.name: values[parameter.name] for parameter in parameters if parameter.name in values}
        # A model that is random only because nothing seeded it comes out the same on a rerun, which can then resume.
        random.seed(0)
        np.random.seed(0)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(0)
        if tensorflow := sys.modules.get("tensorflow"):
            tensorflow.random.set_seed(0)
        if paddle := sys.modules.get("paddle"):
            paddle.seed(0)
        with self.blame(f"{name}()"):
            return getattr(self._module, name)(**values)

    def samples(self, values: Mapping[str, Any]) -> Any:
        samples = self.call("get_samples", values)
        return self._guarded(samples) if isinstance(samples, Iterator) else samples

    def _guarded(self, samples: Iterator[Any]) -> Iterator[Any]:
        with self.blame("get_samples()"):
            yield from samples

    def parameters(self, name: str) -> list[inspect.Parameter]:
        function = getattr(self._module, name)
        try:
            return list(inspect.signature(function, eval_str=True).parameters.values())
        except NameError:  # An annotation that only a type checker can see.
            return list(inspect.signature(function).parameters.values())

    @contextlib.contextmanager
    def blame(self, doing: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self._location]
            line = frames[-1].lineno if frames else getattr(error, "lineno", None)
            place = f"{self.path}:{line}" if line else str(self.path)
            raise InputError(f"{place}: {doing} raised {first_line(error).rstrip('.')}. {_fix(error)}") from error


def _fix(error: BaseException) -> str:
    missing = str(error) if isinstance(error, AttributeError | ImportError) else ""
    if "tensorflow" in missing and "estimator" in missing:
        return 'Estimators need TensorFlow 2.15: add --python "$(modelport env estimator)".'
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        return f"Install it: {install_hint(_EXTRAS[error.name])}"
    return "Fix the model file and run again."
