"""One kind of kernel's time from its sizes: a sum of physical costs, corrected by boosted trees.

It is in NumPy because calibration has only the base install, and the result must be plain data.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from modelport.runtime.core.tensors import Array

Columns: TypeAlias = Mapping[str, Array]

TERMS = ("call", "work", "read", "written", "weights", "cold weights", "moves", "shared bytes", "shared call")
_COLD_BYTES = 24e6
_TOTALS = ("work", "read", "written", "weights", "moves", "footprint", "memory", "mixed", "traffic", "earlier", "age")
# These are noisy, and cut finely would only tell the networks apart.
_OF_THE_NETWORK = ("log:memory", "log:mixed", "log:traffic")
_RATIOS = ("work/read", "work/written", "work/weights", "work/moves", "read/written")
_BINS, _DEPTH, _SHRINKAGE = 32, 6, 3.0
_OUTLIER = 0.25  # In logarithms. A timing that is further off was probably interrupted, and pulls no harder.


@dataclass(frozen=True)
class Tree:
    """Every node at one depth asks the same question: is `features[depth]` over `thresholds[depth]`?"""

    features: tuple[int, ...]
    thresholds: tuple[float, ...]
    leaves: tuple[float, ...]


@dataclass(frozen=True)
class Regressor:
    """`costs` are milliseconds for each of TERMS. The trees add to the logarithm of their sum."""

    costs: tuple[float, ...]
    features: tuple[str, ...]
    trees: tuple[Tree, ...]


class Compiled:
    def __init__(self, regressor: Regressor) -> None:
        self._regressor, trees = regressor, regressor.trees
        self._features = np.array([tree.features for tree in trees], np.intp)
        self._thresholds = np.array([tree.thresholds for tree in trees])
        self._leaves = np.array([tree.leaves for tree in trees])

    def __call__(self, sizes: Columns) -> Array:
        prior: Array = _terms(sizes) @ self._regressor.costs
        if not self._regressor.trees:
            return prior
        values = np.stack([feature(name, sizes, prior) for name in self._regressor.features])
        leaves = np.zeros((len(self._leaves), len(prior)), np.min_scalar_type(self._leaves.shape[1]))
        for features, thresholds in zip(self._features.T, self._thresholds.T, strict=True):
            leaves = 2 * leaves + (values[features] > thresholds[:, None])
        return np.asarray(prior * np.exp(np.take_along_axis(self._leaves, leaves, 1).sum(0)))


def feature(name: str, sizes: Columns, prior: Array) -> Array:
    """Profiles name their features, so a name keeps its meaning."""
    how, _, what = name.partition(":")
    if how == "prior":
        return np.asarray(np.log(prior))
    if how == "ratio":
        over, under = what.split("/")
        return np.asarray(np.log1p(sizes[over]) - np.log1p(sizes[under]))
    size = np.maximum(sizes[what], 1)
    if how == "twos":  # Strides that are large powers of two collide in the caches.
        whole = size.astype(np.int64)
        return np.asarray(np.log2(whole & -whole))
    if how.startswith("waste"):  # Work is done in whole blocks.
        block = int(how.removeprefix("waste"))
        return np.asarray(np.ceil(size / block) * block / size)
    return np.asarray({"log": np.log1p}[how](sizes[what]))


def _terms(sizes: Columns) -> Array:
    cold = sizes["footprint"] ** 2 / (sizes["footprint"] ** 2 + _COLD_BYTES**2)
    memory, mixed, traffic = (
        np.maximum(sizes[name], 1) / 1000 if name in sizes else 1.0 for name in ("memory", "mixed", "traffic")
    )
    others = {
        "call": np.ones_like(cold),
        "work": sizes["work"] / (memory * mixed),  # The three references' shares multiply to 1.
        "cold weights": cold * sizes["weights"] * memory,
        "shared bytes": (sizes["read"] + sizes["written"]) * traffic**2,
        "shared call": np.minimum(sizes["work"] / 1e5, 1) * traffic**2,
    }
    return np.stack([others[name] if name in others else sizes[name] for name in TERMS], 1)


def fit(sizes: Columns, ms: Array, trees: int) -> Regressor:
    """Long kernels count for more, since a model's error is mostly theirs."""
    weight = np.sqrt(np.minimum(ms + 0.002, 1.0))
    weight /= weight.mean()
    costs = _fit_costs(_terms(sizes), ms, weight)
    prior = _terms(sizes) @ costs
    names = ["prior", *(f"log:{name}" for name in sizes), *(f"ratio:{name}" for name in _RATIOS)]
    lengths = [name for name in sizes if name not in _TOTALS and sizes[name].max() > 16]
    names += [f"{how}:{name}" for name in lengths for how in ("twos", "waste16", "waste64")]
    columns = {name: values for name in names if np.ptp(values := feature(name, sizes, prior)) > 0}
    grown = _boost(columns, np.log(ms / prior), weight, trees) if columns else ()
    return Regressor(tuple(float(f"{cost:.5g}") for cost in costs), tuple(columns), grown)


def _fit_costs(terms: Array, ms: Array, weight: Array) -> Array:
    """Multiplicative updates, which keep every cost positive and settle where the relative errors cancel."""
    totals = np.maximum((terms / ms[:, None]).T @ weight, 1e-30)
    costs = np.where(terms.any(0), weight.sum() / totals / terms.shape[1], 0)
    for _ in range(150):
        predicted = terms @ costs
        over, under = (
            terms.T @ (weight * np.clip(ms / predicted, 0.3, 3) ** power / predicted) for power in (0.5, -0.5)
        )
        costs *= over / np.maximum(under, 1e-30)
    return np.asarray(np.maximum(costs, [1e-6, *[0] * (len(costs) - 1)]))


def _boost(named: Columns, target: Array, weight: Array, count: int) -> tuple[Tree, ...]:
    random, rate = np.random.default_rng(0), min(0.3, max(0.06, 16 / max(count, 1)))
    columns, cuts = list(named.values()), []
    for name, values in named.items():
        pieces = _BINS // 4 if name in _OF_THE_NETWORK else _BINS
        cuts.append(np.unique(np.round(np.quantile(values, np.arange(1, pieces) / pieces, method="lower") + 1e-4, 4)))
    bins = np.stack([np.searchsorted(cut, each) for cut, each in zip(cuts, columns, strict=True)])
    depth, error, trees = int(np.clip(np.log2(len(target) / 12), 1, _DEPTH)), target.copy(), []
    for _ in range(count):
        pull, leaf, splits = weight * np.clip(error, -2 * _OUTLIER, 2 * _OUTLIER), np.zeros(len(target), np.intp), []
        offered = random.permutation(len(columns))[: max(4, len(columns) // 3)]
        places = bins[offered] + _BINS * np.arange(len(offered))[:, None]
        repeated = [np.tile(each, len(offered)) for each in (pull, weight)]
        for level in range(depth):
            index, shape = (places + leaf * (len(offered) * _BINS)).ravel(), (1 << level, len(offered), _BINS)
            sums, counts = (np.bincount(index, each, np.prod(shape)).reshape(shape).cumsum(2) for each in repeated)
            above = (sums[..., -1:] - sums) ** 2 / (counts[..., -1:] - counts + _SHRINKAGE)
            which, at = divmod(int((sums**2 / (counts + _SHRINKAGE) + above).sum(0).argmax()), _BINS)
            column = int(offered[which])
            at = min(at, len(cuts[column]) - 1)
            leaf = 2 * leaf + (bins[column] > at)
            splits.append((column, float(cuts[column][at])))
        values = np.round(
            rate * np.bincount(leaf, pull, 1 << depth) / (np.bincount(leaf, weight, 1 << depth) + _SHRINKAGE), 4
        )
        error -= values[leaf]
        features, thresholds = zip(*splits, strict=True)
        trees.append(Tree(features, thresholds, tuple(values.tolist())))
    return tuple(trees)
