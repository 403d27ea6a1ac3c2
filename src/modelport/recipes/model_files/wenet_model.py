"""The installed WeNet's model, as the methods that its C++ decoder calls, and calls to verify them with."""

from __future__ import annotations

import argparse
import copy
import importlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

from modelport.backends.torch.source.call import as_outputs
from modelport.build.core.model import Model
from modelport.build.samples.text_files import read_text
from modelport.recipes.model_files.loading import check_complete, explaining, read_clips, weights_only
from modelport.recipes.wenet import CHUNK, TUNED_WITH
from modelport.runtime.core.errors import InputError, first_line, is_installed
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tolerance import first_difference

_METHODS = (CHUNK, "ctc_activation", "forward_attention_decoder")
_GETTERS = ("subsampling_rate", "right_context", "sos_symbol", "eos_symbol", "is_bidirectional_decoder")
_FRAMES = 16  # Of the encoder's output, in a chunk.
_MAX_CLIPS = 24
_LOADED: dict[str, Any] = {}


class _ConfigLoader(yaml.SafeLoader):
    """Plain data, and the tuples that training writes."""

    def construct_tuple(self, node: Any) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node))


_ConfigLoader.add_constructor("tag:yaml.org,2002:python/tuple", _ConfigLoader.construct_tuple)


def get_model(config: str, checkpoint: str) -> Model:
    with explaining("import WeNet", "Install it from its source, or give --python an interpreter that has it."):
        init_model = importlib.import_module("wenet.utils.init_model").init_model
    with explaining(f"read {config}", "Give --config the train.yaml that training wrote."):
        settings = yaml.load(read_text(Path(config)), _ConfigLoader)
        if not {"input_dim", "output_dim", "encoder_conf"} <= settings.keys():
            raise ValueError("it lacks input_dim, output_dim or encoder_conf")
    with explaining(f"load {checkpoint}", f"Check that it is whole, and was trained with {config}."), weights_only():
        saved = set(torch.load(checkpoint, map_location="cpu", mmap=True, weights_only=True))
        model, settings = init_model(argparse.Namespace(checkpoint=checkpoint), settings)
    check_complete(checkpoint, dict(model.named_parameters()).keys() - saved)
    if lacking := [name for name in (*_METHODS, *_GETTERS) if not hasattr(model, name)]:
        raise InputError(f"{type(model).__name__} has no {lacking[0]}, which WeNet's decoder calls. Use another model.")
    model, tuned_with = _tuned(model.eval().to(memory_format=torch.channels_last), settings["input_dim"])
    _LOADED.update(model=model, settings=settings)
    return Model(
        {name: getattr(model, name) for name in _METHODS},
        {name: getattr(model, name) for name in _GETTERS} | {TUNED_WITH: tuned_with},
        state={CHUNK: {"output_1": "att_cache", "output_2": "cnn_cache"}},
    )


def _tuned(model: Any, features: int) -> tuple[Any, str]:
    own = "torch's own oneDNN path"
    if not is_installed("intel_extension_for_pytorch"):
        return model, f"{own}; Intel Extension for PyTorch is not installed"
    try:
        ipex = importlib.import_module("intel_extension_for_pytorch")
        # Prepacked weights could be neither quantized nor opened by plain torch.
        tuned = ipex.optimize(copy.deepcopy(model), weights_prepack=False)
        chunk = torch.randn(1, _window(model, _FRAMES), features)
        with torch.no_grad():
            before, after = (as_outputs(each.forward_encoder_chunk(chunk, 0, -1)) for each in (model, tuned))
        if name := first_difference(before, after, Gate()):
            raise ValueError(f'it changes "{name}"')
    except (Exception, SystemExit) as error:  # Beside another torch than its own, importing it exits.
        return model, f"{own}; Intel Extension for PyTorch does not work here ({first_line(error, 120)})"
    return tuned, "Intel Extension for PyTorch"


def get_samples(samples: str | None = None) -> dict[str, list[Any]]:
    if "samples" not in _LOADED:
        model, settings = _LOADED["model"], _LOADED["settings"]
        lengths = (411, 250, 900, 131, 640)
        utterances = list(_features(samples, settings)) if samples else [_noise(model, settings, n) for n in lengths]
        utterances = [each for each in utterances if each.size(1) > model.right_context()]
        if not utterances:
            raise InputError(f"The clips in {samples} are too short for one frame of the encoder. Give longer ones.")
        with torch.no_grad():
            encoded = [model.forward_encoder_chunk(each[:, :1000], 0, -1)[0] for each in utterances]
            scoring = [_hypotheses(model, each, number) for number, each in enumerate(encoded)]
        _LOADED["samples"] = dict(zip(_METHODS, (list(_decodes(model, utterances)), encoded, scoring), strict=True))
    return dict(_LOADED["samples"])


def _noise(model: Any, settings: dict[str, Any], frames: int) -> torch.Tensor:
    """Spread as the features that the model was trained on, where it knows those."""
    noise, cmvn = torch.randn(1, frames, settings["input_dim"]), getattr(model.encoder, "global_cmvn", None)
    return noise if cmvn is None else noise / cmvn.istd + cmvn.mean


def _features(path: str, settings: dict[str, Any]) -> Iterator[torch.Tensor]:
    dataset = settings.get("dataset_conf", {})
    if (kind := dataset.get("feats_type", "fbank")) != "fbank":
        raise InputError(f"--samples works with fbank features, and this model takes {kind}. Drop the flag.")
    rate, fbank = dataset.get("resample_conf", {}).get("resample_rate", 16000), dataset.get("fbank_conf", {})
    framing = {key: fbank[key] for key in ("frame_length", "frame_shift", "window_type") if key in fbank}
    kaldi = importlib.import_module("torchaudio.compliance.kaldi")
    for clip in itertools.islice((each for each in read_clips(path, rate) if len(each) > rate // 10), _MAX_CLIPS):
        audio = torch.from_numpy(clip)[None] * 2**15
        yield kaldi.fbank(audio, num_mel_bins=settings["input_dim"], energy_floor=0, sample_frequency=rate, **framing)[
            None
        ]


def _window(model: Any, frames: int) -> int:
    return int((frames - 1) * model.subsampling_rate() + model.right_context() + 1)


def _decodes(model: Any, utterances: Sequence[torch.Tensor]) -> Iterator[dict[str, Any]]:
    """Each utterance with all, some or none of its left context; then one long stream of them all."""
    kinds = itertools.cycle(((_FRAMES, -1), (_FRAMES, 4), (_FRAMES // 2, 2), (_FRAMES, -1), (_FRAMES, 0)))
    for features, (frames, left) in zip(utterances, kinds, strict=False):
        yield from _chunks(model, features[:, :2000], frames, left)
    joined = torch.cat(list(utterances), 1)
    wanted = 300 * _FRAMES * model.subsampling_rate()
    yield from _chunks(model, joined.repeat(1, wanted // joined.size(1) + 1, 1)[:, :wanted], _FRAMES, 2)


def _chunks(model: Any, features: torch.Tensor, frames: int, left: int) -> Iterator[dict[str, Any]]:
    empty = {"att_cache": torch.zeros(0, 0, 0, 0), "cnn_cache": torch.zeros(0, 0, 0, 0)}
    starts = range(0, features.size(1) - model.right_context(), frames * model.subsampling_rate())
    for number, start in enumerate(starts):
        chunk = {"xs": features[:, start : start + _window(model, frames)], "offset": number * frames}
        yield chunk | {"required_cache_size": frames * left} | ({} if number else empty)


def _hypotheses(model: Any, encoded: torch.Tensor, number: int) -> tuple[Any, ...]:
    """The best path, and shorter and shorter starts of it, to be scored again."""
    best = model.ctc_activation(encoded)[0].argmax(-1).unique_consecutive()
    tokens = torch.cat([torch.tensor([model.sos_symbol()]), best[best > 0][:40], torch.tensor([1, 1])])
    lengths = torch.tensor([max(2, len(tokens) - 2 * row) for row in range(2 + number % 4)])
    hypotheses = torch.where(torch.arange(len(tokens)) < lengths[:, None], tokens, model.eos_symbol())
    return hypotheses, lengths, encoded, 0.3 if model.is_bidirectional_decoder() and number % 3 != 2 else 0.0
