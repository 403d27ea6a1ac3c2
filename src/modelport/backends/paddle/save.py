"""A Paddle source as an inference model. A Layer is traced into `model.json`, or with `legacy` `model.pdmodel`."""

import contextlib
import copy
import re
import shutil
from collections.abc import Callable
from typing import Any

import paddle

from modelport.backends.paddle.layer_source import LayerEntry
from modelport.backends.paddle.saved_source import SavedEntry
from modelport.build.core.job import Built, Job
from modelport.runtime.core.errors import StepError, first_line
from modelport.runtime.core.nesting import flatten_outputs


class _Flat(paddle.nn.Layer):  # type: ignore[misc]
    """Paddle rewrites the code that this calls, so that its branches and loops stay in the program."""

    def __init__(self, layer: Any, method: str, arrange: Callable[[Any], tuple[list[Any], dict[str, Any]]]) -> None:
        super().__init__()
        self.layer, self.arrange = layer, paddle.jit.not_to_static(arrange)
        self.function = layer if method == "forward" else getattr(layer, method)

    def forward(self, tensors: list[Any]) -> list[Any]:
        args, kwargs = self.arrange(tensors)
        return _as_list(self.function(*args, **kwargs), tensors)


def _as_list(result: Any, inputs: list[Any]) -> list[Any]:
    """A program cannot fetch its own input, nor one value twice."""
    outputs: list[Any] = []
    for value in flatten_outputs(result).values():
        outputs.append(paddle.assign(value) if any(value is seen for seen in (*inputs, *outputs)) else value)
    return outputs


paddle.jit.not_to_static(_as_list)


def from_layer(job: Job, entry: LayerEntry) -> Built:
    names = job.signature.input_names
    layer = copy.deepcopy(entry.layer)  # Conversion replaces the methods of the layers that it meets.
    _save(_Flat(layer, entry.method, lambda tensors: entry.arguments(dict(zip(names, tensors, strict=True)))), job)
    return Built(f"paddle.jit.save, as {'.pdmodel' if job.options.get('legacy') else '.json'}", kept_branches=("*",))


def from_file(job: Job, entry: SavedEntry) -> Built:
    files = entry.files
    job.target.mkdir()
    shutil.copyfile(files.program, job.target / ("model.pdmodel" if files.is_legacy else "model.json"))
    if files.params:
        shutil.copyfile(files.params, job.target / "model.pdiparams")
    return Built("the source program", kept_branches=("*",))


def _save(flat: _Flat, job: Job) -> None:
    specs = [
        paddle.static.InputSpec([size if isinstance(size, int) else None for size in spec.shape], spec.dtype, spec.name)
        for spec in job.signature.inputs
    ]
    flat.eval()
    try:
        with paddle.pir_utils.DygraphOldIrGuard() if job.options.get("legacy") else contextlib.nullcontext():
            paddle.jit.save(flat, str(job.target / "model"), input_spec=[specs])
    except Exception as error:
        raise StepError(f"paddle.jit.save fails: {_cause(error)}") from error
    (job.target / "model.pdiparams.info").unlink(missing_ok=True)  # A pickle, which only fine-tuning reads.


def _cause(error: Exception) -> str:
    """Paddle's message opens with a traceback of the converted code, and marks the user's line in it."""
    text = str(error)
    marked = re.findall(r"(?m)^\s*(\S.*)\n\s*~+ <--- HERE", text)
    raised = re.findall(r"(?m)^\s*(\w+Error: .*)", text)
    return (raised[-1][:300] if raised else first_line(error)) + "".join(f"\n  {line}" for line in marked[-1:])
