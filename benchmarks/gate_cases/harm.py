"""Judge an artifact by plain arithmetic on fresh inputs. None of modelport's is used.

An artifact is harmful if it is clearly beyond the limits that the docs give, and sound if it is well within them.
"""

import numpy as np

HARMFUL, BORDERLINE, SOUND = "harmful", "borderline", "sound"


def worst(verdicts):
    found = set(verdicts)
    return next(each for each in (HARMFUL, BORDERLINE, SOUND) if each in found or each == SOUND)


def graded(measure, sound, harmful):
    return SOUND if measure <= sound else BORDERLINE if measure < harmful else HARMFUL


def by_channel(head, array):
    """[values, channels]."""
    if head.kind == "classes":
        return array.reshape(-1, 1)
    if head.axis is None or head.kind == "top":
        return array.reshape(len(array), -1)
    return np.moveaxis(array, head.axis, -1).reshape(-1, head.channels)


def paired(head, expected, got):
    """Both as floats, with NaN wherever the source may give anything, and where both give the fill."""
    wanted, given = (np.concatenate([by_channel(head, a) for a in side]).astype(np.float64) for side in (expected, got))
    free = np.zeros(wanted.shape, bool)
    if head.kind == "top":
        free[:, 1::2] = wanted[:, ::2] == 0
    if head.kind == "scores":
        free = (wanted == np.float32(head.fill)) & np.isclose(given, wanted, rtol=0.01)
    return np.where(free, np.nan, wanted), np.where(free, np.nan, np.nan_to_num(given, nan=1e300))


def exact_harm(head, expected, got, usual):
    """Harmful from 1% of a channel's largest value, sound up to 0.01%. `usual` are the answers to ordinary inputs."""
    if any(a.shape != b.shape or a.dtype != b.dtype for a, b in zip(expected, got, strict=True)):
        return HARMFUL
    wanted, given = paired(head, expected, got)
    if head.kind in ("classes", "flags"):
        return graded(np.mean(wanted != given), 0, 0.01)
    both = np.concatenate([wanted, paired(head, usual, usual)[0]])
    scale = np.nanmax(np.where(both == np.float32(head.fill), 0, np.abs(both)), 0, initial=1e-30)
    return graded(np.nanmax(np.abs(given - wanted) / scale, initial=0), 1e-4, 1e-2)


def lossy_harm(head, expected, got):
    """Harmful from twice the noise power or the flips that the gate allows. Sound at 40 dB and a tenth of them."""
    wanted, given = paired(head, expected, got)
    if head.kind in ("classes", "flags"):
        return graded(np.mean(wanted != given, 0).max(), 0.001, 0.02)
    errors = np.nanmean(np.square(np.clip(given - wanted, -1e100, 1e100)), 0)
    spreads = np.nanvar(np.where(wanted == np.float32(head.fill), np.nan, wanted), 0)
    each, pooled = (errors / np.maximum(spreads, 1e-300)).max(), errors.sum() / spreads.sum()
    # A regressor's channels are read one by one. The others are read together, but may not be far off in any.
    verdicts = [graded(each if head.kind == "values" else pooled, 1e-4, 0.02), graded(each, 1e-4, np.inf)]
    rows = ~np.isnan(wanted).any(1)
    if head.kind in ("logits", "probabilities"):
        verdicts.append(graded(np.mean(wanted[rows].argmax(1) != given[rows].argmax(1)), 0.001, 0.02))
    if head.kind == "labels":
        either = (wanted > 0.5) | (given > 0.5)
        verdicts.append(graded(np.mean((wanted > 0.5)[either] != (given > 0.5)[either]), 0.001, 0.02))
    return worst(verdicts)
