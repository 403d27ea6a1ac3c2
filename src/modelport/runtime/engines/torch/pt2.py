"""Programs saved by torch.export."""

from collections.abc import Iterable
from pathlib import Path

import torch

from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.runner import AfterFork, Runner, Settings
from modelport.runtime.engines.torch.call import positional_runner, to_array
from modelport.runtime.engines.torch.pt2_file import load_program


def open_artifact(path: Path, signature: Signature, settings: Settings) -> Runner:
    return positional_runner(load_program(path).module(), signature, settings)


def after_fork(settings: Settings) -> AfterFork:
    return "works"


def intermediates(path: Path, signature: Signature, inputs: Tensors) -> Iterable[Array]:
    interpreter = torch.fx.Interpreter(load_program(path).module(), garbage_collect_values=False)
    positional_runner(interpreter.run, signature, Settings(threads=1))(inputs)
    return [to_array(value) for value in interpreter.env.values() if isinstance(value, torch.Tensor)]
