"""A Paddle classifier or detector, with the inputs' names and the one shape that PaddleSlim saves it with."""

import copy
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from modelport.build.encoders.encoder import Encoder
from modelport.build.samples import gather
from modelport.build.samples.read import Sample, read_samples
from modelport.build.sources.model_file import ModelFile
from modelport.build.sources.open import check_location, split_function
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Signature, TensorSpec
from modelport.runtime.core.tensors import Tensors

_MADE_UP = 4


class _Classifier(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Any:
        return self.model(x)


class _Detector(_Classifier):
    def forward(self, image: Any, im_shape: Any = None, scale_factor: Any = None) -> Any:
        if im_shape is None:
            return self.model({"image": image})
        return self.model({"image": image, "im_shape": im_shape, "scale_factor": scale_factor})


def get_model(model: Any, model_flags: list[str], inputs: tuple[str, ...]) -> Any:
    if isinstance(model, str | os.PathLike):
        check_location(os.fspath(model))
        file = ModelFile(*split_function(os.fspath(model)))
        model = file.call(file.function, file.parse(model_flags, {}))
    else:
        model = copy.deepcopy(model)  # It may be the caller's own, whose mode has to stay.
    if not isinstance(model, paddle.nn.Layer):
        raise InputError(f"The model is a {type(model).__name__}. Give a paddle.nn.Layer.")
    return (_Classifier if inputs == ("x",) else _Detector)(model)


def get_samples(inputs: tuple[str, ...], shape: list[int], given: Any) -> list[Tensors]:
    """The rows of the samples, regrouped into batches of the size that is saved."""
    batch = max(shape[0], 1)
    if given is None:
        noise = np.random.default_rng(0).random((_MADE_UP, batch, *shape[1:]), np.float32)
        samples: Iterator[Sample] = gather.from_objects(list(noise), None, ())
    elif isinstance(given, str | os.PathLike):
        samples = gather.shuffled(read_samples(Path(given)))
    else:
        samples = gather.from_objects(given, None, ())
    rows = (row for sample in samples for row in _rows(sample, inputs, shape[1:]))
    batches: list[Tensors] = []
    while len(group := list(itertools.islice(rows, batch))) == batch and len(batches) < 384:
        batches.append({name: np.stack([row[name] for row in group]) for name in inputs})
    if not batches:
        raise InputError(f"The samples do not fill one batch of {batch}. Add some.")
    return batches


def _rows(sample: Sample, inputs: tuple[str, ...], shape: list[int]) -> Iterator[Tensors]:
    data = Encoder().encode(sample, inputs, Signature((TensorSpec(inputs[0], "float32", (1, *shape)),)))
    if isinstance(data, tuple | list) and len(data) == 1:
        data = data[0]
    if not isinstance(data, Mapping) or (len(data) == 1 and inputs[0] not in data):
        data = {inputs[0]: next(iter(data.values())) if isinstance(data, Mapping) else data}
    main = np.asarray(data.get(inputs[0], ()), np.float32)
    if list(main.shape) != shape and list(main.shape[1:]) != shape:
        raise InputError(f'{sample.name} has no "{inputs[0]}" of shape {["N", *shape]}. Match it with input_shape.')
    main = main.reshape(-1, *shape)
    usual = {"im_shape": shape[-2:], "scale_factor": [1, 1]}
    others = {
        name: np.broadcast_to(np.asarray(data.get(name, usual[name]), np.float32), (len(main), 2))
        for name in inputs[1:]
    }
    for index, row in enumerate(main):
        yield {inputs[0]: row} | {name: values[index] for name, values in others.items()}
