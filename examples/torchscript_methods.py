"""Several methods and constants in one frozen TorchScript file, which plain torch opens.

modelport export examples/torchscript_methods.py --to ts-script --precision fp32,int8 --min-agreement 0.95 -o out/m
python examples/torchscript_methods.py out/m/ts-script-fp32/model.pt

The model is untrained, so its scores are full of near ties, and int8 would miss the default agreement.
"""

import sys

import torch
from torch import nn

import modelport


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(40, 128), nn.ReLU(), nn.Linear(128, 64))
        self.head = nn.Linear(64, 8)
        nn.init.normal_(self.head.weight, std=0.2)  # The default leaves the scores closer than bf16 can tell apart.
        self.blank = 0

    def encode(self, features: torch.Tensor, skip: int = 1) -> torch.Tensor:
        return self.encoder(features[:, ::skip])

    def score(self, encoded: torch.Tensor) -> torch.Tensor:
        return self.head(encoded).log_softmax(-1)

    def blank_symbol(self) -> int:
        return self.blank

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.score(self.encode(features, 2))


def get_model():
    model = Recogniser().eval()
    return modelport.Model(
        {"encode": model.encode, "score": model.score},
        constants={"blank_symbol": model.blank_symbol, "frame_ms": 10},
        whole=model,
    )


def get_samples():
    return [torch.randn(1, frames, 40) for frames in range(60, 160, 10)]


if __name__ == "__main__":
    saved = torch.jit.load(sys.argv[1])
    print(saved.score(saved.encode(torch.randn(1, 100, 40), 2)).shape, saved.blank_symbol(), saved.frame_ms)
