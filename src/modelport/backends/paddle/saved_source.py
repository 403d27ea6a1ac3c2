"""A saved Paddle inference model as the source. The reference is its program, run as it is written."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from modelport.backends.paddle.read_program import read_program
from modelport.build.sources.layout import by_name
from modelport.build.sources.source import Context, Source, SourceEntry
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.engines.paddle.files import PaddleFiles, find_paddle_files
from modelport.runtime.engines.paddle.runner import Predictor, open_files


class SavedEntry(SourceEntry):
    framework = "paddle-file"
    title = "Paddle Inference"

    def __init__(self, files: PaddleFiles, threads: int) -> None:
        self.files, self._threads = files, threads
        signature = read_program(files).signature
        self.declared: Signature | None = signature
        self._names = signature.input_names
        try:
            self._predictor = Predictor(files, threads, "literal")
        except (ValueError, RuntimeError, NotImplementedError, MemoryError, OSError) as error:
            weights = files.params or files.program.with_suffix(".pdiparams")
            raise InputError(
                f"Paddle cannot open {files.program}: {first_line(error, 200).rstrip('.')}. "
                f"Check that {weights} is whole, and was saved with it."
            ) from error

    def parameters(self) -> list[str]:
        return self._names

    def bind(self, samples: Iterable[tuple[str, Any]]) -> Iterable[Tensors]:
        return (by_name(name, sample, self._names) for name, sample in samples)

    def __call__(self, inputs: Tensors) -> Tensors:
        """The program's own names for its outputs are generated ones, such as linear_0.tmp_1."""
        return {f"output_{index}": array for index, array in enumerate(self._predictor(inputs))}

    def has_native_loop(self, signature: Signature) -> bool:
        return b"while" in self.files.program.read_bytes()

    def as_served(self) -> Callable[[Tensors], object]:
        return open_files(self.files, self._threads)

    def fingerprint(self, folder: Path) -> str:
        digest = hashlib.sha256()
        for file in self.files.paths:
            with file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)
        return digest.hexdigest()

    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files.paths)


def open_saved(path: Path, context: Context) -> Source:
    files = find_paddle_files(path)
    assert files is not None
    if set(context.entries) - {"forward"}:
        raise InputError(f"{files.program.name} is one program, so it has no entries to pick. Drop --entry.")
    return Source(files.program.name, {"forward": SavedEntry(files, context.threads)})
