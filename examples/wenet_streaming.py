"""WeNet's encoder as one streaming ONNX graph. The offset is state too, so `stream(xs)` needs nothing else.

modelport optimize examples/wenet_streaming.py --config train.yaml --checkpoint final.pt --clips CLIPS/ \\
    --python WENET_PYTHON -o out/wenet

It reads its clips with soundfile.
"""

import argparse
from pathlib import Path

import soundfile
import torch
import yaml
from torchaudio.compliance import kaldi
from wenet.utils.init_model import init_model

import modelport

FRAMES, LEFT = 16, 4  # The encoder's frames in a chunk, and the earlier chunks that it attends to.
SUBSAMPLING, CONTEXT = 4, 3  # Of WeNet's usual conv2d input layer.


class Encoder(torch.nn.Module):
    def __init__(self, model, left_chunks):
        super().__init__()
        self.encoder, self.cache_size = model.encoder, FRAMES * left_chunks

    def forward(self, xs, offset, att_cache, cnn_cache):
        ys, att_cache, cnn_cache = self.encoder.forward_chunk(xs, offset, -1, att_cache, cnn_cache)
        return ys, offset + ys.size(1), att_cache[:, :, -self.cache_size :], cnn_cache


def load_wenet(config, checkpoint):
    return init_model(argparse.Namespace(checkpoint=str(checkpoint)), yaml.safe_load(config.read_text()))[0].eval()


def get_model(config: Path, checkpoint: Path, left_chunks: int = LEFT):
    return modelport.Model(
        {"forward_encoder_chunk": Encoder(load_wenet(config, checkpoint), left_chunks).eval()},
        constants={"chunk_seconds": FRAMES * SUBSAMPLING / 100},
        state={"forward_encoder_chunk": {"output_1": "offset", "output_2": "att_cache", "output_3": "cnn_cache"}},
    )


def get_samples(config: Path, clips: Path):
    """The clips as one stream. Only its first chunk has the state."""
    bins, empty = yaml.safe_load(config.read_text())["input_dim"], torch.zeros(0, 0, 0, 0)
    audio = torch.cat(
        [torch.from_numpy(soundfile.read(path, dtype="float32")[0]) for path in sorted(clips.glob("*.wav"))]
    )
    features = kaldi.fbank(audio[None] * 2**15, num_mel_bins=bins)
    chunks = features.unfold(0, FRAMES * SUBSAMPLING + CONTEXT, FRAMES * SUBSAMPLING).transpose(1, 2)[:, None]
    yield {"xs": chunks[0], "offset": torch.tensor(0), "att_cache": empty, "cnn_cache": empty}
    yield from ({"xs": chunk} for chunk in chunks[1:])
