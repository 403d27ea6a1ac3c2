"""Resize an image of bytes as torchvision does. Pillow has the same filters, but rounds a level or two apart."""

import numpy as np

from modelport.runtime.core.tensors import Array

_MOST_BITS = 22  # Of a weight's fraction.
_BLOCK = 16  # New pixels along an axis that one product gives. Their weights are zero outside a narrow band.


def _bilinear(x: Array) -> Array:
    return np.asarray(np.maximum(1 - x, 0))


def _bicubic(x: Array) -> Array:
    near, far = (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _lanczos(x: Array) -> Array:
    return np.where(x < 3, np.sinc(x) * np.sinc(x / 3), 0)


_FILTERS = {"torch-bilinear": (_bilinear, 1), "torch-bicubic": (_bicubic, 2), "torch-lanczos": (_lanczos, 3)}


def antialiased(pixels: Array, height: int, width: int, resample: str) -> Array:
    """`pixels` are `[height, width, channels]`. The width changes first, and each pass is rounded to bytes."""
    columns = _along_first_axis(pixels.swapaxes(0, 1), width, resample)
    return _along_first_axis(columns.swapaxes(0, 1), height, resample)


def _along_first_axis(pixels: Array, length: int, resample: str) -> Array:
    if len(pixels) == length:
        return pixels
    taps, weights = _taps(len(pixels), length, resample)
    resized = np.empty((length, *pixels.shape[1:]), np.uint8)
    for start in range(0, length, _BLOCK):
        block = slice(start, start + _BLOCK)
        first, end = taps[block].min(), taps[block].max() + 1
        band = np.zeros((len(taps[block]), end - first))
        np.put_along_axis(band, taps[block] - first, weights[block], 1)
        read = pixels[first:end].astype(np.float64, order="C")  # Which holds these sums exactly.
        sums = np.tensordot(band[:, : len(read)], read, 1)
        resized[block] = (sums + 0.5).clip(0, 255)
    return resized


def _taps(old: int, new: int, resample: str) -> tuple[Array, Array]:
    """For each new pixel, the old ones that it reads, and their weights as 16 bits of fixed point hold them."""
    shape, radius = _FILTERS[resample]
    stretch = max(old / new, 1.0)
    centres, support = old / new * (np.arange(new)[:, None] + 0.5), radius * stretch
    firsts = np.maximum((centres - support + 0.5).astype(int), 0)
    ends = np.minimum((centres + support + 0.5).astype(int), old)
    taps = firsts + np.arange((ends - firsts).max())
    weights = shape(np.abs((taps - centres + 0.5) * (1 / stretch))) * (taps < ends)
    weights /= weights.sum(1, keepdims=True)
    largest = weights.max()
    one = 2 ** max(bits for bits in range(_MOST_BITS + 1) if largest * 2**bits + 0.5 < 2**15)
    return taps, np.trunc(weights * one + np.copysign(0.5, weights)) / one
