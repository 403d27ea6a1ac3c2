"""`LatencyPredictor`: a model's latency on a device, from that device's profile."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack, get_args

from modelport.latency.download import open_profile
from modelport.latency.evaluate import present_pace
from modelport.latency.graph import channel_block
from modelport.latency.predict import Estimator, Method, Prediction
from modelport.latency.prepare import Graph, GraphOptions, prepared
from modelport.latency.reference import Pace
from modelport.runtime.core.errors import InputError


class LatencyPredictor:
    """`profile` is a device profile's path or URL, and `sha256` is the checksum that it has to have."""

    def __init__(self, profile: str | os.PathLike[str], sha256: str | None = None) -> None:
        self._estimator = Estimator(open_profile(profile, sha256))
        self._pace: Pace | None = None
        self._notes: list[str] = []
        if self._estimator.profile.block not in (0, channel_block()):
            self._notes.append(
                "This machine lays convolutions out otherwise than the profile's does, so their kernels may differ. "
                "Predict on a CPU of the same family."
            )

    def load(self, model: Any, samples: Any = None, **options: Unpack[GraphOptions]) -> Graph:
        """Find the kernels of a source as `export` takes it, of a bundle, or of an `onnx.ModelProto`.

        With no `precision`, they are those of a bundle's default artifact, or of the one that `optimize` is expected to
        choose, as far as the profile knows modelport's kernels.
        """
        return load_graph(self, model, samples, options)

    def predict(
        self, model: Any, samples: Any = None, *, method: Method = "regressor", **options: Unpack[GraphOptions]
    ) -> Prediction:
        """`model` is what `load` takes, or what it gave. With the method `table`, only look-up is used."""
        if method not in get_args(Method):
            raise InputError(f'--method "{method}" is unknown. Choose from {", ".join(get_args(Method))}.')
        if isinstance(model, Graph) and (options or samples is not None):
            raise InputError("The graph is loaded already. Give its samples and options to load().")
        graph = model if isinstance(model, Graph) else self.load(model, samples, **options)
        prediction = self._estimator.predict(graph.kernels, method, self._pace)
        ends = [prediction, *(self._estimator.predict(each, method, self._pace) for each in graph.others)]
        return dataclasses.replace(
            prediction,
            low_ms=min(each.low_ms for each in ends),
            high_ms=max(each.high_ms for each in ends),
            warnings=(*prediction.warnings, *graph.notes, *self._notes),
            artifact=graph.artifact,
        )

    def rescale(self) -> None:
        """Time the reference networks here for a second. Later predictions are for the machine's present speed."""
        with tempfile.TemporaryDirectory(prefix="modelport-") as folder:
            self._pace = present_pace(self._estimator.profile, Path(folder))


def load_graph(
    predictor: LatencyPredictor, model: Any, samples: Any, options: GraphOptions, flags: Sequence[str] = ()
) -> Graph:
    """`flags` are a model file's parameters, as typed."""
    with prepared(predictor._estimator, model, samples, options, flags) as found:
        return found.graph
