"""Networks that other projects publish: with their weights where a package or the hub has them, or else their code."""

import argparse
import importlib.util
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def in_package(package, path):
    """Without importing the package, which needs much that its files do not."""
    if (spec := importlib.util.find_spec(package)) is None:
        raise ModuleNotFoundError(f"No module named '{package}'")
    return Path(spec.origin).parent / path


def sentences(data):
    rows = [line.split("\t")[0] for line in (data / "sst2" / "dev.tsv").read_text().splitlines()[1:]]
    return [row for row in rows if len(row) > 60 and row.isascii()]


def piper_calls(data, lengths):
    """Letters stand in for phonemes. With no noise, every runtime speaks for equally long."""
    ids = json.loads(Path(hf_hub_download(PIPER[0], f"{PIPER[1]}.json")).read_text())["phoneme_id_map"]
    calls = []
    for text, length in zip(sentences(data), lengths, strict=False):
        letters = [letter for letter in text if letter in ids][:length]
        row = [*ids["^"], *(number for letter in letters for number in (*ids[letter], *ids["_"])), *ids["$"]]
        calls.append([np.array([row]), np.array([len(row)]), np.float32([0, 1, 0])])
    return calls


def printed(data, sizes):
    """Lines of text in grey on a tinted page, as many as fit."""
    lines, rng, pages = iter(sentences(data) * 20), np.random.default_rng(0), []
    for height, width in sizes:
        page = Image.new("RGB", (width, height), tuple(rng.integers(190, 256, 3).tolist()))
        for top in range(4, height - 30, 48):
            font = ImageFont.load_default(int(rng.integers(20, 34)))
            ImageDraw.Draw(page).text((rng.integers(2, 20), top), next(lines), (int(rng.integers(90)),) * 3, font)
        pages.append(torch.from_numpy(np.asarray(page, np.float32) / 127.5 - 1).permute(2, 0, 1)[None])
    return pages


def timm_model(name):
    """A name with no tag for its weights gets random ones, also where training would start from zeros."""
    import timm

    model = timm.create_model(name, pretrained="." in name)
    for parameter in model.parameters():
        if not parameter.any():
            parameter.data.normal_(0, 0.05)
    return model


class WenetChunk(torch.nn.Module):
    """The encoder of its U2++ recipe for AISHELL, with 16 frames in a chunk and four chunks in its cache.

    The chunk's offset is fixed, so every runtime may fold the positions' product.
    """

    def __init__(self):
        super().__init__()
        from wenet.models.transformer.encoder import ConformerEncoder

        streaming = {"causal": True, "use_dynamic_chunk": True, "cnn_module_norm": "layer_norm"}
        self.encoder = ConformerEncoder(80, 256, 4, 2048, 12, cnn_module_kernel=8, **streaming)

    def forward(self, frames, attention_cache, convolution_cache):
        return self.encoder.forward_chunk(frames, 64, 64, attention_cache, convolution_cache)


class DeepFilterFrame(torch.nn.Module):
    """DeepFilterNet 3's encoder and both decoders on one frame, as its runtime calls them for noisy speech."""

    def __init__(self):
        super().__init__()
        import upstream_weights

        from modelport.recipes.model_files import deepfilter_model

        with tempfile.TemporaryDirectory() as folder:
            upstream_weights.deepfilternet(argparse.Namespace(model="deepfilternet3", out=Path(folder)))
            self.model = deepfilter_model._load(Path(folder), False, "best")
        for weight in self.model.parameters():
            if weight.ndim == 3:  # The grouped products' own first weights let the signal fade to nothing.
                weight.data.normal_(0, (2 / weight.shape[1]) ** 0.5)
        self.features = deepfilter_model._features

    def forward(self, bands, spectrum):
        *skips, embedding, c0, snr = self.model.enc(bands, spectrum)
        return self.model.erb_dec(embedding, *reversed(skips)), self.model.df_dec(embedding, c0), snr
