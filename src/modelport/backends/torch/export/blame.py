"""Turn what an exporter raises or warns about into a line of the user's code, and what to change there."""

import contextlib
import io
import itertools
import linecache
import logging
import re
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.jit._trace import TracerWarning
from torch.overrides import TorchFunctionMode

from modelport.backends.torch.export import frozen as frozen_module
from modelport.backends.torch.export.frozen import FrozenValues
from modelport.backends.torch.repairs.nodes import INTERNALS
from modelport.backends.torch.source.call import reference_mode
from modelport.backends.torch.source.entry import TorchEntry
from modelport.backends.torch.syntax import checking_lines
from modelport.build.core.job import Built, Job
from modelport.build.sources.own_code import calling_line, is_own, own_files, quote, raising_line
from modelport.runtime.core.errors import InputError, StepError, first_line
from modelport.runtime.core.tensors import read_case

_UNSUPPORTED = (
    r"Exporting the operator '(?:\w+::)?(\w+)'",
    r"No ONNX function found for <OpOverload\(op='(?:\w+\.)?(\w+)'",
    r"ONNX export of operator (\w+)",
    r"ONNX export failed on an operator with unrecognized namespace \w+::(\w+)",
)


@dataclass
class Attempt:
    """Collects the places where the tracer turned a tensor into a constant."""

    frozen: dict[tuple[str, int], None] = field(default_factory=dict)
    sizes: set[int] = field(default_factory=set)
    warnings: tuple[str, ...] = ()
    values: FrozenValues = field(default_factory=FrozenValues)

    def built(self, note: str, kept: tuple[str, ...] = ()) -> Built:
        for file, line in self.frozen:
            self.sizes |= {int(number) for number in re.findall(r"\b\d+\b", linecache.getline(file, line))}
        frozen = tuple(quote(*place) for place in self.frozen)
        sizes = tuple(sorted(size for size in self.sizes | self.values.thresholds if size > 2))
        values = tuple(quote(*place) for place in self.values.places)
        return Built(note, None, kept, frozen, values, suspect_sizes=sizes, warnings=self.warnings)


@contextlib.contextmanager
def attempt(job: Job, entry: TorchEntry) -> Iterator[Attempt]:
    """Run an exporter quietly. Whatever it raises becomes a StepError that names the place."""
    files, found = own_files(entry.module), Attempt()

    def on_warning(message: Any, category: type[Warning], file: str, line: int, *rest: Any) -> None:
        freezes = issubclass(category, TracerWarning) and re.match("Converting|Using len|Iterat", str(message))
        found.values.warnings += bool(freezes)
        if freezes and file == frozen_module.__file__:
            file, line = _caller_of_the_mode()
        if freezes and is_own(file, files) and line not in checking_lines("".join(linecache.getlines(file))):
            found.frozen[file, line] = None

    silenced = logging.root.manager.disable
    log, INTERNALS._jit_onnx_log = INTERNALS._jit_onnx_log, lambda *_: None  # On a failure it prints the whole graph.
    # torch.export prints its partial graph when it fails, which a caller's own process should not see.
    with warnings.catch_warnings(), reference_mode(entry.device), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("always")
        warnings.showwarning = on_warning  # type: ignore[assignment]
        logging.disable(logging.CRITICAL)
        try:
            yield found
        except (InputError, StepError):
            raise
        except Exception as error:
            raise StepError(_explain(error, job, entry, files)) from error
        finally:
            logging.disable(silenced)
            INTERNALS._jit_onnx_log = log


def _caller_of_the_mode() -> tuple[str, int]:
    """The tracer names the frame that called torch, which under a TorchFunctionMode is the mode's."""
    places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    outer = itertools.dropwhile(lambda place: place[0] != frozen_module.__file__, places)
    passing = (frozen_module.__file__, torch.overrides.__file__, torch._tensor.__file__)
    return next(place for place in outer if place[0] not in passing)


def _explain(error: BaseException, job: Job, entry: TorchEntry, files: set[str]) -> str:
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    text = "\n".join(map(str, chain))
    operator = next((match[1] for pattern in _UNSUPPORTED if (match := re.search(pattern, text))), None)
    place = _first_use(operator, job, entry, files) if operator else None
    quoted = re.findall(r'([^\s"\']+\.py)(?:", line |:|\()(\d+)', text)
    place = place or raising_line(error, files)
    place = place or next(((file, int(line)) for file, line in reversed(quoted) if is_own(file, files)), None)
    lines = [f"the operator {operator} is not supported" if operator else first_line(chain[-1], 200)]
    if place:
        lines.append(f"  {quote(*place)}")
    if operator:
        lines.append("  Write it with simpler operators, move it out of the model, or use --to ts-trace.")
    return "\n".join(lines)


def _first_use(operator: str, job: Job, entry: TorchEntry, files: set[str]) -> tuple[str, int] | None:
    places = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = getattr(func, "__name__", "").strip("_")
            if len(name) > 2 and (operator.strip("_").endswith(name) or name.startswith(operator.strip("_"))):
                places.append(calling_line(files))
            return func(*args, **(kwargs or {}))

    with contextlib.suppress(Exception), Watch():
        entry.run(entry.fresh(), read_case(job.examples[0]).inputs)
    return next(filter(None, places), None)
