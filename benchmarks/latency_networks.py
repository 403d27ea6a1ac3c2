"""Write the networks that latency prediction is judged on, as ONNX files with random weights.

The predictor is tuned on the families in DIR/development, and judged on those in DIR/held-out. A held-out family whose
errors lead to a change in the predictor moves to the others.
"""

import argparse
import warnings
from pathlib import Path

import latency_modules as own
import torch
import transformers as hf
from torch import nn


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def image(size, batch=1):
    return torch.randn(batch, 3, size, size)


def tokens(length, batch=1):
    return torch.randint(5, 1000, (batch, length))


def auto(name, **settings):
    config = hf.AutoConfig.for_model(name, **settings)
    config.use_cache, config._attn_implementation = False, "eager"
    model = hf.T5EncoderModel(config) if name == "t5" else hf.AutoModel.from_config(config)
    return FirstOutput(model.encoder if name in ("whisper", "encodec") else model)


def encoder(name, width, layers, heads=None, **settings):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads or width // 64}
    return auto(name, **sizes, **{"intermediate_size": 4 * width} | settings)


def speech(name, width, layers, channels, **settings):
    return encoder(name, width, layers, conv_dim=[channels] * 7, **settings)


def stages(first):
    return [first * 2**n for n in range(4)]


# Each family: a function that gives a model and its input, and the arguments of each size.
DEVELOPMENT = {
    "resnet": (
        lambda kind, depths, first, size: (
            auto("resnet", layer_type=kind, depths=depths, hidden_sizes=stages(first)),
            image(size),
        ),
        [("basic", [2] * 4, 64, 224), ("bottleneck", [3, 4, 6, 3], 256, 192), ("basic", [1] * 4, 64, 96)],
    ),
    "mobilenet_v2": (
        lambda width, size: (auto("mobilenet_v2", depth_multiplier=width, tf_padding=False), image(size)),
        [(0.5, 128), (1.0, 224), (1.4, 256)],
    ),
    "convnext": (
        lambda first, size: (auto("convnext", hidden_sizes=stages(first), depths=[2, 2, 6, 2]), image(size)),
        [(40, 160), (64, 224), (96, 224)],
    ),
    "vit": (
        lambda w, n, size: (encoder("vit", w, n, image_size=size), image(size)),
        [(192, 12, 224), (384, 8, 160), (768, 4, 224)],
    ),
    "bert": (lambda w, n, *s: (encoder("bert", w, n), tokens(*s)), [(128, 2, 128), (384, 6, 64, 4), (768, 8, 16)]),
    "gpt2": (
        lambda w, n, length: (auto("gpt2", n_embd=w, n_layer=n, n_head=w // 64, vocab_size=8000), tokens(length)),
        [(256, 4, 256), (512, 6, 64), (768, 4, 1)],
    ),
    "lstm": (
        lambda w, n, both, *s: (own.Recurrent(nn.LSTM, w, w, n, both, 2000, nn.Embedding(2000, w)), tokens(*s)),
        [(128, 1, True, 100), (256, 2, False, 64, 8), (650, 2, False, 35)],
    ),
    "wav2vec2": (
        lambda w, n, c, length: (speech("wav2vec2", w, n, c), torch.randn(1, length)),
        [(256, 4, 128, 32000), (384, 6, 256, 48000), (768, 4, 512, 16000)],
    ),
    "separator": (
        lambda w, n, length: (own.Separator(w, n), torch.randn(1, length)),
        [(64, 4, 8000), (128, 8, 16000), (256, 6, 24000)],
    ),
    "regnet": (
        lambda kind, first, group, size: (
            auto("regnet", layer_type=kind, hidden_sizes=stages(first), depths=[1, 2, 5, 2], groups_width=group),
            image(size),
        ),
        [("x", 32, 16, 224), ("y", 48, 8, 192), ("y", 96, 24, 224)],
    ),
    "efficientnet": (
        lambda w, d, size: (
            auto("efficientnet", width_coefficient=w, depth_coefficient=d, hidden_dim=int(1280 * w)),
            image(size),
        ),
        [(0.5, 0.6, 160), (1.0, 1.0, 224), (1.0, 1.1, 288)],
    ),
    "mobilenet_v1": (
        lambda width, *s: (auto("mobilenet_v1", depth_multiplier=width, tf_padding=False), image(*s)),
        [(0.25, 128), (0.75, 192), (1.0, 224, 4)],
    ),
    "unet": (
        lambda width, depth, size: (own.UNet(width, depth), image(size)),
        [(16, 2, 96), (16, 4, 256), (32, 3, 160)],
    ),
    "swin": (
        lambda w, depths: (auto("swin", embed_dim=w, depths=depths, num_heads=stages(w // 32)), image(224)),
        [(32, [2, 2, 2, 2]), (64, [2, 2, 4, 2]), (96, [2, 2, 6, 2])],
    ),
    "distilbert": (
        lambda w, n, length: (auto("distilbert", dim=w, n_layers=n, n_heads=w // 64, hidden_dim=4 * w), tokens(length)),
        [(256, 3, 32), (512, 4, 256), (768, 6, 128)],
    ),
    "electra": (
        lambda w, n, *s: (encoder("electra", w, n, embedding_size=128), tokens(*s)),
        [(256, 12, 48), (256, 6, 384), (320, 4, 24, 8)],
    ),
    "t5": (
        lambda w, n, length: (
            auto("t5", d_model=w, num_layers=n, num_heads=w // 64, d_ff=4 * w, vocab_size=8000),
            tokens(length),
        ),
        [(256, 4, 40), (384, 4, 200), (512, 6, 96)],
    ),
    "llama": (
        lambda w, n, length: (encoder("llama", w, n, intermediate_size=w * 11 // 4, vocab_size=8000), tokens(length)),
        [(256, 4, 128), (512, 8, 8), (576, 6, 64)],
    ),
    "whisper": (
        lambda w, n, frames: (
            auto(
                "whisper",
                d_model=w,
                encoder_layers=n,
                encoder_attention_heads=w // 64,
                encoder_ffn_dim=4 * w,
                decoder_layers=1,
                decoder_attention_heads=w // 64,
                max_source_positions=frames // 2,
            ),
            torch.randn(1, 80, frames),
        ),
        [(192, 3, 400), (384, 4, 1000), (512, 6, 500)],
    ),
    "conformer": (
        lambda w, n, c, length: (
            speech("wav2vec2-conformer", w, n, c, position_embeddings_type="rotary"),
            torch.randn(1, length),
        ),
        [(128, 4, 64, 32000), (256, 6, 128, 64000), (512, 4, 256, 24000)],
    ),
    "tdnn": (
        lambda w, frames: (own.tdnn(w), torch.randn(1, 40, frames)),
        [(128, 100), (256, 600), (512, 300)],
    ),
    "poolformer": (
        lambda first, size: (
            auto("poolformer", hidden_sizes=stages(first), depths=[2, 2, 4, 2]),
            image(size),
        ),
        [(24, 128), (40, 224), (64, 192)],
    ),
    "gru": (
        lambda w, n, both, batch, frames: (own.Recurrent(nn.GRU, 80, w, n, both, 32), torch.randn(batch, frames, 80)),
        [(96, 2, False, 1, 300), (256, 3, True, 1, 200), (512, 2, False, 4, 100)],
    ),
    "crnn": (
        lambda w, hidden, length: (own.crnn(w, hidden), torch.randn(1, 1, 32, length)),
        [(16, 64, 128), (32, 128, 400), (64, 256, 256)],
    ),
}
HELD_OUT = {
    "vgg": (
        lambda first, depths, size: (own.vgg(first, depths), image(size)),
        [(16, [1, 1, 2, 2], 64), (32, [2, 2, 3, 3, 3], 160), (64, [1, 1, 2, 2, 2], 128)],
    ),
    "squeezenet": (lambda step, *s: (own.squeezenet(step), image(*s)), [(8, 128), (16, 224), (24, 192, 2)]),
    "densenet": (
        lambda growth, depths, size: (own.densenet(growth, depths), image(size)),
        [(12, [4, 4, 4], 128), (16, [4, 8, 12, 8], 224), (32, [6, 12, 24, 16], 192)],
    ),
    "mobilevit": (
        lambda widths, necks, size: (auto("mobilevit", hidden_sizes=widths, neck_hidden_sizes=necks), image(size)),
        [
            ([64, 80, 96], [16, 16, 24, 48, 64, 80, 320], 128),
            ([96, 120, 144], [16, 32, 48, 64, 80, 96, 384], 192),
            ([144, 192, 240], [16, 32, 64, 96, 128, 160, 640], 256),
        ],
    ),
    "segformer": (
        lambda w, size: (auto("segformer", hidden_sizes=[w, 2 * w, 5 * w, 8 * w]), image(size)),
        [(32, 128), (32, 320), (64, 224)],
    ),
    "levit": (
        lambda w, n: (auto("levit", hidden_sizes=[w, 2 * w, 3 * w], depths=[n] * 3), image(224)),
        [(64, 2), (128, 4), (192, 3)],
    ),
    "albert": (lambda w, n, *s: (encoder("albert", w, n), tokens(*s)), [(256, 6, 24), (384, 4, 80, 2), (768, 6, 64)]),
    "roformer": (
        lambda w, n, length: (encoder("roformer", w, n, embedding_size=w, vocab_size=8000), tokens(length)),
        [(192, 4, 300), (384, 6, 128), (640, 4, 20)],
    ),
    "gpt_neox": (
        lambda w, n, length: (encoder("gpt_neox", w, n, vocab_size=8000), tokens(length)),
        [(128, 6, 200), (512, 6, 48), (768, 4, 4)],
    ),
    "mobilebert": (
        lambda n, *s: (auto("mobilebert", num_hidden_layers=n, vocab_size=8000), tokens(*s)),
        [(4, 32), (12, 128), (8, 48, 4)],
    ),
    "deepspeech": (
        lambda w, n, both, frames: (own.deepspeech(w, n, both), torch.randn(1, 1, 80, frames)),
        [(128, 2, True, 100), (320, 3, False, 300), (512, 2, True, 160)],
    ),
    "dprnn": (
        lambda w, n, chunks, frames: (own.DualPath(w, n), torch.randn(chunks, frames, w)),
        [(32, 2, 12, 20), (48, 3, 24, 32), (64, 2, 40, 50)],
    ),
    "quartznet": (
        lambda w, n, frames: (own.quartznet(w, n), torch.randn(1, 64, frames)),
        [(64, 3, 128), (256, 5, 400), (384, 6, 700)],
    ),
    "encodec": (
        lambda w, length: (auto("encodec", num_filters=w, norm_type="time_group_norm"), torch.randn(1, 1, length)),
        [(8, 12000), (16, 48000), (32, 24000)],
    ),
    "hifigan": (
        lambda w, frames: (
            hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(upsample_initial_channel=w)),
            torch.randn(1, frames, 80),
        ),
        [(64, 20), (128, 60), (256, 32)],
    ),
}


def write(model, example, path):
    model.eval()
    for weight in model.parameters():  # Exporters merge equal weights, and fresh biases are all zero.
        weight.data += 1e-3 * torch.randn_like(weight)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        try:
            torch.onnx.export(model, (example,), path, input_names=["x"], opset_version=17, dynamo=False)
        except torch.onnx.errors.UnsupportedOperatorError:
            torch.onnx.export(model, (example,), path, input_names=["x"], external_data=False, verbose=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    folder = parser.parse_args().folder
    for part, families in (("development", DEVELOPMENT), ("held-out", HELD_OUT)):
        (folder / part).mkdir(parents=True, exist_ok=True)
        for family, (make, sizes) in families.items():
            for number, arguments in enumerate(sizes):
                if not (path := folder / part / f"{family}-{number}.onnx").exists():
                    torch.manual_seed(0)
                    write(*make(*arguments), path)
                    print(path, flush=True)


if __name__ == "__main__":
    main()
