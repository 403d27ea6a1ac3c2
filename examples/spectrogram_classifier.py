"""A small audio classifier, trained in seconds on clips that it makes itself.

modelport optimize examples/spectrogram_classifier.py -o out/demo
"""

import math

import torch
from torch import nn

RATE = 16000
SOUNDS = ("tone", "rising", "falling", "beeps", "hiss")


def mel_filters(n_fft: int, bands: int) -> torch.Tensor:
    mels = torch.linspace(0, 2595 * math.log10(1 + RATE / 2 / 700), bands + 2)
    edges = 700 * (10 ** (mels / 2595) - 1)
    hertz = torch.linspace(0, RATE / 2, n_fft // 2 + 1)
    rising = (hertz - edges[:-2, None]) / (edges[1:-1] - edges[:-2])[:, None]
    falling = (edges[2:, None] - hertz) / (edges[2:] - edges[1:-1])[:, None]
    return torch.minimum(rising, falling).clamp(min=0)


class SpectrogramClassifier(nn.Module):
    """STFT, mel bands, two convolutions and a GRU: the usual shape of a keyword spotter."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(400))
        self.register_buffer("filters", mel_filters(400, 40))
        self.convolutions = nn.Sequential(
            nn.BatchNorm1d(40),
            nn.Conv1d(40, width, 5, stride=2, padding=2),
            nn.ReLU(),
            nn.Conv1d(width, width, 5, stride=2, padding=2),
            nn.ReLU(),
        )
        self.recurrent = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, classes)

    def forward(self, audio: torch.Tensor) -> dict[str, torch.Tensor]:
        spectrum = torch.stft(audio, 400, 160, window=self.window, return_complex=True)
        bands = torch.log(self.filters @ spectrum.abs().square() + 1e-4)
        states, _ = self.recurrent(self.convolutions(bands).transpose(1, 2))
        return {"logits": self.head(states.mean(1))}


def make_clips(count: int, seconds: float = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(len(SOUNDS), (count,))
    time = torch.arange(int(seconds * RATE)) / RATE
    pitch = 600 + 1500 * torch.rand(count, 1)
    slope = torch.tensor([0.0, 0.6, -0.6, 0.0, 0.0])[labels, None]
    audio = torch.sin(2 * math.pi * pitch * time * (1 + slope * time / 2))
    audio = torch.where(labels[:, None] == 3, audio * (torch.sin(2 * math.pi * 6 * time) > 0), audio)
    audio = audio * (labels[:, None] != 4) * (0.05 + 0.3 * torch.rand(count, 1))
    return audio + 0.02 * torch.randn_like(audio), labels


def get_model(steps: int = 120, width: int = 64) -> nn.Module:
    torch.manual_seed(0)
    model = SpectrogramClassifier(len(SOUNDS), width)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(steps):
        audio, labels = make_clips(16)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(audio)["logits"], labels).backward()
        optimizer.step()
    return model.eval()


def get_samples(count: int = 200) -> list[dict[str, torch.Tensor]]:
    """Clips of a second or so. Their lengths differ, which makes the time axis dynamic."""
    torch.manual_seed(1)
    clips = (make_clips(1, seconds=(0.9, 1.0, 1.0, 1.1)[number % 4]) for number in range(count))
    return [{"audio": audio, "label": label} for audio, label in clips]
