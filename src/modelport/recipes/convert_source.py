"""What a worker loads for convert-model: the user's model and data, in the shapes that modelport takes."""

import functools
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from modelport.build.core.request import SampleFiles
from modelport.build.encoders.encoder import Encoder
from modelport.build.samples import gather
from modelport.build.sources.layout import by_name
from modelport.build.sources.model_file import RECEIVER, ModelFile
from modelport.recipes.adapted import Adapted
from modelport.recipes.convert_flags import UserFlags
from modelport.recipes.convert_notes import Notes
from modelport.runtime.core.errors import InputError, require

_LOADER = "get_dataloader_fn"


class Conversion:
    def __init__(self, arguments: tuple[str, ...], notes: Path) -> None:
        own = UserFlags((*arguments, "--ignore-unknown-parameters"), ()).own
        if own.tf_allow_growth:
            os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
        framework = "torch" if own.input_type == "pyt" else "tensorflow"
        require(framework, framework, f"--input-type {own.input_type}")
        sys.path.append(str(Path.cwd()))  # Such files import their project's packages from its root.
        self._file = None if own.input_type == "tf-savedmodel" else ModelFile(own.input_path, "get_model")
        self._loader = ModelFile(own.dataloader, _LOADER, "a function that yields batches") if own.dataloader else None
        wanted = [(self._file, "get_model"), (self._file, RECEIVER), (self._loader, _LOADER)]
        self._flags = UserFlags(arguments, [(file, name) for file, name in wanted if file and file.has(name)])
        Notes(tuple(self._flags.unknown)).write(notes)  # Ahead of the model, which may fail for want of one of them.
        self.adapted = self._adapt()
        Notes(tuple(self._flags.unknown), self.adapted.inputs, self.adapted.outputs).write(notes)

    def _call(self, file: ModelFile | None, function: str) -> Any:
        assert file is not None
        if not file.has(function):
            raise InputError(f"{file.path} has no function {function}, which states an Estimator's inputs. Define it.")
        return file.call(function, self._flags.values_for(file, function))

    def _adapt(self) -> Adapted:
        own = self._flags.own
        if own.input_type == "pyt":
            from modelport.recipes.convert_torch import adapt_module

            return adapt_module(self._call(self._file, "get_model"), own.output_type, own.precision)
        from modelport.recipes import convert_tensorflow as tensorflow

        if own.input_type == "tf-savedmodel":
            return tensorflow.adapt_saved_model(own.input_path)
        model = self._call(self._file, "get_model")
        if own.input_type == "tf-keras":
            return tensorflow.adapt_keras(model)
        return tensorflow.adapt_estimator(model, functools.partial(self._call, self._file, RECEIVER))

    def samples(self) -> Iterator[Any]:
        """`--samples` replaces the dataloader."""
        names = self.adapted.inputs
        for label, sample in self._from_files() if self._flags.own.samples else self._from_loader():
            inputs = sample if names is None else by_name(label, sample, names)
            if missing := [name for name in names or () if name not in inputs]:
                raise InputError(f'{label} has {", ".join(inputs)}, but no "{missing[0]}", which the model takes.')
            yield self.adapted.arrange(inputs)

    def _from_files(self) -> Iterator[tuple[str, Any]]:
        encoder, names = Encoder(), self.adapted.inputs or []
        for sample in gather.shuffled(gather.from_files(SampleFiles(self._flags.own.samples), encoder.sample_rate)):
            yield sample.name, gather.split_label(encoder.encode(sample, names, self.adapted.declared), names, False)[0]

    def _from_loader(self) -> Iterator[tuple[str, Any]]:
        assert self._loader is not None
        batches = self._call(self._loader, _LOADER)
        if not callable(batches):
            raise InputError(f"{self._loader.path}: {_LOADER}() has to return a function, which yields the batches.")
        with self._loader.blame("the dataloader"):
            for number, batch in enumerate(batches(), 1):
                if not (isinstance(batch, tuple | list) and len(batch) == 3 and isinstance(batch[1], Mapping)):
                    raise InputError(
                        f"{self._loader.path}: batch {number} is not (ids, inputs, targets), with a dict of arrays as "
                        "its inputs. Yield those three."
                    )
                yield f"batch {number} of the dataloader", batch[1]


@functools.lru_cache(maxsize=1)
def conversion(arguments: tuple[str, ...], notes: Path) -> Conversion:
    """get_model and get_samples share one."""
    return Conversion(arguments, notes)
