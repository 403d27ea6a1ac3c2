"""The STFT, its inverse and the FFT family, over pairs of real tensors."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modelport.backends.torch.repairs.complex_tensor import Complex, is_complex, lift
from modelport.backends.torch.repairs.nodes import as_tensor, concrete, node, untraced


def _centred_window(window: Tensor | None, win_length: Any, n_fft: int) -> Tensor:
    with untraced():
        length = len(window) if window is not None else concrete(win_length) or n_fft
    window = torch.ones(length) if window is None else window
    return window if length == n_fft else F.pad(window, ((n_fft - length) // 2, (n_fft - length + 1) // 2))


def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if is_complex(input) or align_to_window:
        raise NotImplementedError("stft of a complex signal, or aligned to its window, is not supported")
    n_fft = concrete(n_fft)
    hop, window = concrete(hop_length) or n_fft // 4, _centred_window(window, win_length, n_fft)
    signal = input if input.ndim == 2 else input[None]
    if center:
        signal = F.pad(signal[:, None], (n_fft // 2, n_fft // 2), pad_mode)[:, 0]
    with untraced():
        expected = torch.stft(signal, n_fft, hop, window=window, center=False, onesided=onesided, return_complex=True)
    inputs = [signal[..., None], hop, window, n_fft]
    with untraced():
        result = torch.view_as_real(expected.transpose(1, 2))
    (frames,) = node("STFT", inputs, [result], fixed=(-1, -2), onesided_i=int(onesided is not False))
    frames = frames / math.sqrt(n_fft) if normalized else frames
    frames = frames.transpose(1, 2) if input.ndim == 2 else frames[0].transpose(0, 1)
    return Complex(frames[..., 0], frames[..., 1]) if return_complex else frames


def istft(
    input: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Tensor:
    """The inverse transform, the window and the overlap-add are together one transposed convolution."""
    if return_complex:
        raise NotImplementedError("istft to a complex signal is not supported")
    n_fft, spectrum = concrete(n_fft), lift(input)
    hop, window = concrete(hop_length) or n_fft // 4, _centred_window(window, win_length, n_fft)
    bins = n_fft // 2 + 1
    with untraced():
        unit = torch.eye(bins, dtype=torch.complex128)
        basis = torch.fft.irfft(torch.cat((unit, 1j * unit)), n_fft, norm="ortho" if normalized else None)
        basis = basis.to(spectrum.real.dtype)
    parts = torch.cat((spectrum.real[..., :bins, :], spectrum.imag[..., :bins, :]), -2)
    parts = parts if parts.ndim == 3 else parts[None]
    with untraced():
        kernel, squared = (basis * window)[:, None], (window * window)[None, None]
    signal = F.conv_transpose1d(parts, kernel, stride=hop)[:, 0]
    envelope = F.conv_transpose1d(torch.ones_like(parts[:1, :1]), squared, stride=hop)[:, 0]
    signal = (signal / envelope.clamp(min=1e-11))[:, n_fft // 2 if center else 0 :]
    if length is not None:
        signal = _resize(signal, length)
    elif center:
        signal = signal[:, : -(n_fft // 2)]
    return signal if spectrum.real.ndim == 3 else signal[0]


def _resize(values: Tensor, length: Any) -> Tensor:
    """Cut the last axis to `length`, or pad it with zeros."""
    missing = (as_tensor(length) - values.shape[-1]).clamp(min=0)
    return torch.cat((values, values.new_zeros(*values.shape[:-1], missing)), -1)[..., :length]  # type: ignore[call-overload]


def _transform(z: Any, inverse: bool, norm: str | None, onesided: bool = False) -> Complex:
    """Along the last axis. In double precision, since ONNX Runtime's float32 DFT misses the exact gate."""
    pairs = torch.stack((z.real, z.imag), -1) if isinstance(z, Complex) else z[..., None]
    rows = pairs.reshape(-1, *pairs.shape[-2:]).double()
    with untraced():
        whole = torch.view_as_complex(rows.contiguous()) if isinstance(z, Complex) else rows[..., 0]
        expected = (torch.fft.rfft if onesided else torch.fft.ifft if inverse else torch.fft.fft)(whole)
        result = torch.view_as_real(expected.resolve_conj())
    (done,) = node("DFT", [rows], [result], fixed=(-1,), inverse_i=int(inverse), onesided_i=int(onesided))
    done = done.to(pairs.dtype).reshape(*pairs.shape[:-2], done.shape[1], 2)
    if norm in ("ortho", "forward"):
        scale = as_tensor(pairs.shape[-2]).to(pairs.dtype) ** (0.5 if norm == "ortho" else 1.0)
        done = done * scale if inverse else done / scale
    return Complex(done[..., 0], done[..., 1])


def _fft(kind: str, input: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> Any:
    z = (lift(input) if is_complex(input) or kind.startswith("i") else input).transpose(dim, -1)
    if kind == "irfft":
        n = 2 * (z.shape[-1] - 1) if n is None else n
        real, imag = (_resize(part, n // 2 + 1) for part in (z.real, z.imag))
        index = torch.arange(n)
        mirrored = torch.minimum(index, n - index)
        whole = Complex(real[..., mirrored], imag[..., mirrored] * (1 - 2 * (index > mirrored).to(imag.dtype)))
        return _transform(whole, True, norm).real.transpose(dim, -1)
    if n is not None:
        z = Complex(_resize(z.real, n), _resize(z.imag, n)) if isinstance(z, Complex) else _resize(z, n)
    return _transform(z, kind == "ifft", norm, onesided=kind == "rfft").transpose(dim, -1)


def _fftn(kind: str, default: Any, input: Any, s: Any = None, dim: Any = None, norm: str | None = None) -> Any:
    axes = [dim] if isinstance(dim, int) else list(dim or default or range(-len(s or input.shape), 0))
    steps = list(zip(axes, s or [None] * len(axes), strict=True))
    # The last axis is the one-sided one: first on the way in, last on the way out.
    for axis, size in steps if kind == "irfft" else reversed(steps):
        input = _fft(kind if axis == axes[-1] else kind.replace("r", ""), input, size, axis, norm)
    return input


def _shift(inverse: bool, input: Any, dim: int | Sequence[int] | None = None) -> Any:
    for axis in [dim] if isinstance(dim, int) else dim or range(input.ndim):
        n = input.shape[axis]
        input = input.index_select(axis, (torch.arange(n) + (n // 2 if inverse else n - n // 2)) % n)
    return input


def _frequencies(onesided: bool, n: Any, d: float = 1.0, **_: Any) -> Any:
    index = torch.arange(n // 2 + 1 if onesided else n)
    return (index if onesided else torch.where(index < (n + 1) // 2, index, index - n)).float() / (n * d)


OPERATORS: dict[str, Callable[..., Any]] = {
    "stft": stft,
    "istft": istft,
    "fft_fftshift": functools.partial(_shift, False),
    "fft_ifftshift": functools.partial(_shift, True),
    "fft_fftfreq": functools.partial(_frequencies, False),
    "fft_rfftfreq": functools.partial(_frequencies, True),
}
for _kind in ("fft", "ifft", "rfft", "irfft"):
    OPERATORS[f"fft_{_kind}"] = functools.partial(_fft, _kind)
    OPERATORS[f"fft_{_kind}2"] = functools.partial(_fftn, _kind, (-2, -1))
    OPERATORS[f"fft_{_kind}n"] = functools.partial(_fftn, _kind, None)
