"""Complex spectra and inverse transforms."""

import torch
from torch import nn

from tests.backends.torch.faults.kinds.fault import fault, noise


class Synthesis(nn.Module):
    def __init__(self):
        super().__init__()
        self.window = nn.Buffer(torch.hann_window(32))

    def forward(self, magnitude, phase):
        return torch.istft(torch.polar(magnitude, phase), 32, 8, window=self.window)


@fault(samples=noise((1, 12, 8), (1, 6, 8), (1, 19, 8)), checks=noise((2, 1, 8), (3, 9, 8), (1, 90, 8)))
class LongConvolution(nn.Module):
    """A convolution by real FFTs of the input's length."""

    def __init__(self):
        super().__init__()
        self.kernel = nn.Linear(8, 8)

    def forward(self, x):
        n = x.shape[1]
        spectrum = torch.fft.rfft(x, n=2 * n, dim=1) * torch.fft.rfft(self.kernel(x).tanh(), n=2 * n, dim=1)
        return torch.fft.irfft(spectrum, n=2 * n, dim=1)[:, :n] / n


@fault(
    samples=noise((1, 3, 12, 18), (1, 3, 24, 12), (1, 3, 10, 13)),
    checks=noise((2, 3, 7, 16), (1, 3, 29, 5), (1, 3, 2, 4)),
)
class FourierUnit(nn.Module):
    """A two-dimensional spectrum is mixed and inverted."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(6, 6, 1)

    def forward(self, x):
        z = torch.fft.rfft2(x, norm="ortho")
        real, imag = self.mix(torch.cat((z.real, z.imag), 1)).chunk(2, 1)
        return torch.fft.irfft2(torch.complex(real, imag), s=x.shape[-2:], norm="ortho")


@fault(samples=noise((1, 9, 8), (1, 14, 8), (1, 6, 8)), checks=noise((2, 2, 8), (1, 51, 8), (3, 7, 8)))
class Vocoder(nn.Module):
    """A submodule turns predicted magnitude and phase into audio."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 34)
        self.synthesis = Synthesis()

    def forward(self, x):
        level, phase = self.head(x).transpose(1, 2).chunk(2, 1)
        return self.synthesis(level.exp(), phase)


@fault(samples=noise((1, 256), (1, 160), (1, 371)), checks=noise((2, 77), (1, 1001), (3, 128)))
class RealPairs(nn.Module):
    """A normalized STFT with a short window, edited as real pairs."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(2, 2)
        self.window = nn.Buffer(torch.hamming_window(24))

    def forward(self, x):
        z = torch.stft(x, 32, 8, 24, self.window, normalized=True, return_complex=True)
        z = torch.view_as_complex(self.mix(torch.view_as_real(z)).contiguous())
        return torch.istft(z, 32, 8, 24, self.window, normalized=True)


@fault(samples=noise((1, 256), (1, 160), (1, 371)), checks=noise((2, 77), (1, 1001), (3, 128)))
class TwoStems(nn.Module):
    """Two sources are separated with settings passed as keywords."""

    def __init__(self):
        super().__init__()
        self.masks = nn.Conv1d(17, 34, 1)
        self.settings = {"n_fft": 32, "hop_length": 8}

    def forward(self, x):
        window = torch.hann_window(32)
        z = torch.stft(x, window=window, return_complex=True, **self.settings)
        masks = self.masks(z.abs().log1p()).sigmoid().chunk(2, 1)
        return torch.stack([torch.istft(z * m, window=window, length=x.size(-1), **self.settings) for m in masks], 1)
