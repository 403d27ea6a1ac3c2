"""Find the two files of a Paddle inference model, without importing Paddle."""

import os
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

from modelport.runtime.core.errors import InputError, require

# The codes in a .pdmodel.
DTYPES = {
    "bool": 0,
    "int16": 1,
    "int32": 2,
    "int64": 3,
    "float16": 4,
    "float32": 5,
    "float64": 6,
    "uint8": 20,
    "int8": 21,
}
_PROGRAMS = (".pdmodel", ".json")
_WEIGHTS = (".pdiparams", ".pdparams")
_OLDEST = ("__model__", "__params__")


@dataclass(frozen=True)
class PaddleFiles:
    """A model with no weights has no `params`."""

    program: Path
    params: Path | None

    @property
    def is_legacy(self) -> bool:
        """Paddle 2's protobuf program, which quantization and Paddle-Lite need; and not Paddle 3's JSON."""
        return self.program.suffix.lower() != ".json"

    @property
    def paths(self) -> list[Path]:
        return [self.program, *filter(None, [self.params])]


def find_paddle_files(path: Path) -> PaddleFiles | None:
    """`path` is either file, their common prefix or their folder. None if it is not a Paddle model."""
    if path.is_dir():
        programs = [each for each in sorted(path.iterdir()) if _is_program(each)]
        if len({each.stem for each in programs}) > 1:
            raise InputError(f"{path} holds several Paddle models. Name one, such as {programs[0]}.")
    elif path.suffix.lower() in _WEIGHTS and path.is_file():
        programs = list(filter(_is_program, _named(path.with_suffix(""), _PROGRAMS)))
        if not programs:
            raise InputError(
                f"{path} holds only weights, and has no .pdmodel or .json beside it. "
                "Save the model with paddle.jit.save, or load the weights in a model file's get_model()."
            )
    else:
        programs = list(filter(_is_program, [path] if path.exists() else _named(path, _PROGRAMS)))
    if not programs:
        return None
    program = min(programs, key=lambda each: each.suffix.lower() == ".json")
    weights = [program.with_name(_OLDEST[1])] if program.name == _OLDEST[0] else []
    weights += _named(program.with_suffix(""), _WEIGHTS[:1])
    return PaddleFiles(program, next(filter(Path.is_file, weights), None))


def list_paddle_files(path: Path) -> list[Path]:
    files = None if path.is_dir() else find_paddle_files(path)
    return files.paths if files else [path]


def require_paddle(purpose: str) -> None:
    require("paddle", "paddle", purpose)
    # scikit-learn switches this off, and then the Intel OpenMP that Paddle brings hangs in a forked child.
    os.environ["KMP_INIT_AT_FORK"] = "TRUE"
    warnings.filterwarnings("ignore", "No ccache found")  # Paddle says so on import, and we compile nothing.
    if "tensorflow" in sys.modules and "paddle" not in sys.modules:
        raise InputError(
            f"{purpose} needs Paddle, which crashes when it is imported after TensorFlow. "
            "Import paddle first, or use another process."
        )


def _named(prefix: Path, suffixes: tuple[str, ...]) -> list[Path]:
    spellings = (each for suffix in suffixes for each in (suffix, suffix.upper()))
    return [file for each in spellings if (file := Path(f"{prefix}{each}")).is_file()]


def _is_program(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix.lower() != ".json":
        return path.suffix.lower() == ".pdmodel" or path.name == _OLDEST[0]
    with path.open("rb") as file:
        return b'"base_code"' in file.read(256) or bool(_named(path.with_suffix(""), _WEIGHTS[:1]))
