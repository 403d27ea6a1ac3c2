"""The models of gpu.py, with seeded weights and inputs. A `small` one has the same layers, but few and narrow."""

import torch
import transformers
from torch import nn

SAMPLES = 128


class OneOutput(nn.Module):
    def __init__(self, model, output):
        super().__init__()
        self.model, self.output = model, output

    def forward(self, x):
        return self.model(x)[self.output]


class Text(OneOutput):
    def forward(self, ids, mask):
        return self.model(ids, mask)[self.output]


class Recurrent(nn.Module):
    """A speech enhancer's usual shape: a mask for each frame of a spectrogram."""

    def __init__(self, width):
        super().__init__()
        self.front, self.head = nn.Conv1d(161, width, 3, padding=1), nn.Linear(width, 161)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, x):
        return x * self.head(self.lstm(self.front(x).relu().transpose(1, 2))[0]).sigmoid().transpose(1, 2)


def get_model(name, small: bool = False):
    torch.manual_seed(0)
    if name == "bert-base":
        sizes = {"hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 2, "max_position_embeddings": 128}
        config = transformers.BertConfig(**(sizes if small else {}))
        model = Text(transformers.BertModel(config, add_pooling_layer=False), "last_hidden_state")
    elif name == "resnet-50":
        config = transformers.ResNetConfig(**({"depths": [1, 1], "hidden_sizes": [64, 128]} if small else {}))
        model = OneOutput(transformers.ResNetModel(config), "last_hidden_state")
        settle_norms(model, inputs(name, small, 8))
    elif name == "whisper-encoder":  # Whisper base's.
        width, layers, positions = (64, 1, 100) if small else (512, 6, 1500)
        sizes = {"d_model": width, "encoder_ffn_dim": 4 * width, "max_source_positions": positions}
        config = transformers.WhisperConfig(**sizes, encoder_layers=layers, encoder_attention_heads=8, decoder_layers=0)
        model = OneOutput(transformers.WhisperModel(config).encoder, "last_hidden_state")
    else:
        model = Recurrent(32 if small else 256)
    return model.eval()


def settle_norms(model, batch):
    """As a trained network has them: statistics that fit, and blocks that each add a little to their input."""
    for path, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.constant_(layer.weight, 0.2 if path.endswith("layer.2.normalization") else 1.0)
    with torch.no_grad():
        model.train()(**batch)


def inputs(name, small, rows):
    if name == "bert-base":
        ids = torch.randint(1000, 30000, (rows, 32 if small else 128))
        return {"ids": ids, "mask": torch.ones_like(ids)}
    shapes = {"resnet-50": (3, 224, 224), "whisper-encoder": (80, 3000), "recurrent": (161, 200)}
    small_shapes = {"resnet-50": (3, 32, 32), "whisper-encoder": (80, 200), "recurrent": (161, 20)}
    return {"x": torch.randn(rows, *(small_shapes if small else shapes)[name])}


def get_samples(name, small: bool = False):
    """A few lengths, where the model takes any."""
    for number in range(SAMPLES):
        sample = inputs(name, small, 1)
        cut = number % 3 if name in ("bert-base", "recurrent") else 0
        yield {key: each[..., : each.shape[-1] - cut] for key, each in sample.items()}
