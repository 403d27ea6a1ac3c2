"""What the recipes' model files share."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from unittest import mock

from modelport.build.samples.gather import shuffled
from modelport.build.samples.read import read_samples
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.core.tensors import Array


@contextlib.contextmanager
def explaining(what: str, fix: str) -> Iterator[None]:
    """The user did not write this model file, so an error must point at what they did give."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot {what}: {first_line(error).rstrip('.')}. {fix}") from error


@contextlib.contextmanager
def weights_only() -> Iterator[None]:
    """Every torch.load in the block uses weights_only, whatever the upstream package passes."""
    with mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="0"):
        yield


def check_complete(checkpoint: object, missing: Iterable[str]) -> None:
    """Upstream only logs this, and exports the layers as they were initialised."""
    if names := sorted(missing):
        raise InputError(
            f"{checkpoint} lacks {len(names)} of the model's weights, such as {names[0]}. "
            "Use the config that it was trained with."
        )


def read_clips(path: str, rate: int) -> Iterator[Array]:
    for sample in shuffled(read_samples(Path(path), sample_rate=rate)):
        if sample.kind != "audio":
            raise InputError(f"{sample.name} is not audio. Give --samples an audio file, or a folder of them.")
        yield sample.data
