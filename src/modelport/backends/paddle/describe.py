"""What a Paddle inference model holds."""

from pathlib import Path

from modelport.backends.paddle.read_program import read_program
from modelport.build.core.contents import Contents
from modelport.runtime.core.signature import Signature, TensorSpec
from modelport.runtime.engines.paddle.files import find_paddle_files


def read(path: Path) -> Contents:
    files = find_paddle_files(path)
    assert files is not None
    program = read_program(files)
    outputs = tuple(TensorSpec(f"output_{index}", "tensor", ("...",)) for index in range(program.outputs))
    signature = Signature(program.signature.inputs, outputs)
    return Contents("Paddle inference model", {"forward": signature}, program.operators, tuple(files.paths))
