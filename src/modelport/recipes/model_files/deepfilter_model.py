"""The installed DeepFilterNet's model: its three parts, or all of it, with the names that its runtime expects."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from modelport.build.core.model import Model
from modelport.recipes.deepfilternet import FULL, INPUTS, OUTPUTS
from modelport.recipes.model_files.loading import check_complete, explaining, read_clips, weights_only
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Tensors, npz_writer

_MAX_CLIPS = 8
_LOADED: dict[str, Any] = {}


class Named(nn.Module):
    """A part whose outputs have names. Any beyond those, such as DeepFilterNet2's alpha, are left out."""

    def __init__(self, part: nn.Module, name: str) -> None:
        super().__init__()
        self.part, self.names = part, OUTPUTS[name]
        self.training = False

    def named(self, *inputs: Tensor) -> dict[str, Tensor]:
        result = self.part(*inputs)
        return dict(zip(self.names, result if isinstance(result, tuple) else (result,), strict=False))

    def enc(self, feat_erb: Tensor, feat_spec: Tensor) -> dict[str, Tensor]:
        return self.named(feat_erb, feat_spec)

    def erb_dec(self, emb: Tensor, e3: Tensor, e2: Tensor, e1: Tensor, e0: Tensor) -> dict[str, Tensor]:
        return self.named(emb, e3, e2, e1, e0)

    def df_dec(self, emb: Tensor, c0: Tensor) -> dict[str, Tensor]:
        return self.named(emb, c0)

    def full(self, spec: Tensor, feat_erb: Tensor, feat_spec: Tensor) -> dict[str, Tensor]:
        return self.named(spec, feat_erb, feat_spec)


class InPlaceOfPart(Named):
    """Gives the whole model what the part gave, but by way of the entry, so that the parts can be chained."""

    def __init__(self, part: nn.Module, name: str) -> None:
        super().__init__(part, name)
        self.entry = name

    def forward(self, *inputs: Tensor) -> Any:
        named, result = tuple(getattr(self, self.entry)(*inputs).values()), self.part(*inputs)
        return (*named, *result[len(named) :]) if isinstance(result, tuple) else named[0]


def get_model(base: str, pf: bool, epoch: str, vectors: str, full: bool = False) -> Model:
    model = _load(Path(base), pf, int(epoch) if epoch.isdigit() else epoch)
    if full:
        return Model({FULL: Named(model, FULL).full})
    _write_vectors(model, Path(vectors))
    for name in INPUTS:
        setattr(model, name, InPlaceOfPart(getattr(model, name), name))
    return Model({name: getattr(getattr(model, name), name) for name in INPUTS}, whole=Named(model, FULL).full)


def _upstream(name: str) -> Any:
    """The package's own __init__ imports parts of torchaudio that newer releases lack, and that no export needs."""
    with explaining("import DeepFilterNet", "Install deepfilternet, or give --python an interpreter that has it."):
        if "df" not in sys.modules:
            if (spec := importlib.util.find_spec("df")) is None:
                raise ModuleNotFoundError("No module named 'df'")
            sys.modules["df"] = importlib.util.module_from_spec(spec)
        return importlib.import_module(name)


def _load(base: Path, pf: bool, epoch: int | str) -> Any:
    config, models, checkpoints = _upstream("df.config").config, _upstream("df.model"), _upstream("df.checkpoint")
    with explaining(f"read {base / 'config.ini'}", "Give the folder that training wrote."):
        config.load(str(base / "config.ini"), config_must_exist=True, allow_defaults=True, allow_reload=True)
        if pf:
            config.set("mask_pf", True, bool, models.ModelParams().section)
        _LOADED["settings"] = models.ModelParams()
        mask_only = config("mask_only", cast=bool, section="train", default=False, save=False)
        model = models.init_model(_transform(), run_df=not mask_only).cpu()
    if epoch != "none":
        missing: set[str] = set()
        hook = model.register_load_state_dict_post_hook(lambda _, keys: missing.update(keys.missing_keys))
        what = f"load epoch {epoch} from {base / 'checkpoints'}"
        with explaining(what, "Check --epoch, and that the file is whole."), weights_only():
            found = checkpoints.read_cp(model, "model", str(base / "checkpoints"), epoch=epoch)
        hook.remove()
        if found is None:
            raise InputError(f"{base / 'checkpoints'} has no model_*.ckpt. Give the folder that training wrote.")
        check_complete(f"The checkpoint of epoch {found}", missing & dict(model.named_parameters()).keys())
    return model.eval()


def _transform() -> Any:
    each = _LOADED["settings"]
    return _upstream("libdf").DF(each.sr, each.fft_size, each.hop_size, each.nb_erb, each.min_nb_freqs)


def _features(audio: Array) -> dict[str, Tensor]:
    libdf, transform = _upstream("libdf"), _transform()
    alpha, spectrum = _upstream("df.utils").get_norm_alpha(False), transform.analysis(audio[None].astype(np.float32))
    bands = libdf.erb_norm(libdf.erb(spectrum, transform.erb_widths()), alpha)
    low = libdf.unit_norm(np.ascontiguousarray(spectrum[..., : _LOADED["settings"].nb_df]), alpha)
    spec, feat_spec = (torch.view_as_real(torch.as_tensor(each))[:, None] for each in (spectrum, low))
    return {"spec": spec, "feat_erb": torch.as_tensor(bands)[:, None], "feat_spec": feat_spec}


def _noise(frames: Sequence[int]) -> list[Array]:
    random = np.random.default_rng(0)
    return [random.standard_normal(count * _LOADED["settings"].hop_size, np.float32) for count in frames]


def _write_vectors(model: Any, folder: Path) -> None:
    features = _features(np.random.default_rng(0).standard_normal(_LOADED["settings"].sr, np.float32))
    known = {"feat_erb": features["feat_erb"], "feat_spec": features["feat_spec"][:, 0].permute(0, 3, 1, 2)}
    for name, inputs in INPUTS.items():
        with torch.no_grad():
            known |= Named(getattr(model, name), name).named(*(known[key] for key in inputs))
        for side, keys in (("input", inputs), ("output", OUTPUTS[name])):
            arrays: Tensors = {key: known[key].contiguous().numpy() for key in keys}
            with npz_writer(folder / f"{name}_{side}.npz", compress=True) as add:
                add(arrays)


def get_samples(samples: str | None = None) -> list[dict[str, Tensor]]:
    settings = _LOADED["settings"]
    clips = itertools.islice(read_clips(samples, settings.sr), _MAX_CLIPS) if samples else ()
    real = [clip[: 10 * settings.sr] for clip in clips if len(clip) >= 8 * settings.hop_size]
    return [_features(audio) for audio in (*_noise((100, 7, 31)), *real)]
