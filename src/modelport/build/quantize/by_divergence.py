"""Choose the layers of a model that generates which may be narrow, by what each adds to the KL divergence."""

import bisect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from modelport.build.quantize.cases import Quota
from modelport.build.quantize.sensitivity import groups_within
from modelport.build.verify.divergence import Probabilities
from modelport.runtime.core.progress import tell
from modelport.runtime.core.tensors import Array, Tensors, read_case

WithOnly: TypeAlias = Callable[[Sequence[int], Tensors], Sequence[Array]]  # These layers narrow, and the rest wide.
_Text: TypeAlias = tuple[Tensors, Probabilities]

_FEW_POSITIONS = 96  # For one layer's harm.
_MOST_SCORES = 50_000_000


def choose_sensitive(
    with_only: WithOnly, sizes: Sequence[int], cases: Sequence[Path], aim: float, quota: Quota
) -> list[int]:
    """The layers that stay wide, taken by their harm for each weight until the divergence is at most `aim`."""
    texts: list[_Text] = []
    few, scores, positions = 0, 0, 0
    for inputs in (read_case(path).inputs for path in cases):
        wide = with_only([], inputs)[0]
        texts.append((inputs, Probabilities(wide)))
        few += positions < _FEW_POSITIONS
        scores, positions = scores + wide.size, positions + wide.size // wide.shape[-1]
        if scores > _MOST_SCORES:
            break
    if _divergence(with_only, range(len(sizes)), texts) <= aim:
        return []
    harm = _harm(with_only, len(sizes), texts[:few], quota.share(0.6))
    order: list[int] = np.argsort(-harm / sizes, kind="stable").tolist()
    count = bisect.bisect_left(
        range(len(order)), True, 1, key=lambda n: _divergence(with_only, order[n:], texts) <= aim
    )
    return order[:count]


def _divergence(with_only: WithOnly, narrow: Sequence[int], texts: Sequence[_Text]) -> float:
    return float(np.concatenate([wide.divergences(with_only(narrow, inputs)[0]) for inputs, wide in texts]).mean())


def _harm(with_only: WithOnly, count: int, texts: Sequence[_Text], quota: Quota) -> Array:
    """With no quota for each, neighbours are measured together, but never more than eight."""
    harm = np.zeros(count)
    for group in groups_within(count, len(texts), quota, most=8):
        tell(f"measuring the divergence of layer {group.start + 1} of {count}")
        harm[group] = _divergence(with_only, group, texts) / len(group)
    return harm
