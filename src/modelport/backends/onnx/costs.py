"""The least time that an unbuilt int8 candidate can be hoped to take, from what a run has measured so far."""

from modelport.build.search.planner import Situation

PLAIN_NAME, MIXED_NAME = "onnx-fp32", "onnx-int8-kernels"
LOST = ("rejected", "failed", "skipped")

# The most that a runtime's own int8 gains over the plain export, on a CPU with and without instructions for it.
_INT8_GAIN = 3.3
_INT8_GAIN_SATURATING = 2.0
_PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "FusedGemm")
_PRODUCT_GAIN = 4.0  # In int8, whose weights take a quarter of the memory.
_MOST_SHARE = 0.85  # With a scale for each tensor, some layers nearly always have to stay in float.
_SURE_SHARE, _SURE_SECONDS = 0.5, 0.001


def has_timed_kernels(situation: Situation) -> bool:
    """Once their widest mix is rejected, they are nothing to beat."""
    is_lost = situation.status(MIXED_NAME) in ("failed", "skipped") or situation.status(f"{MIXED_NAME}-wide") in LOST
    return bool(situation.measure(MIXED_NAME)) and not is_lost


def int8_gain(situation: Situation) -> float:
    return _INT8_GAIN_SATURATING if situation.cpu.saturates_int8 else _INT8_GAIN


def within_the_gate(situation: Situation, in_float: float, in_int8: float) -> float:
    """The time of another quantizer's mix, given that with no layer in int8 and that with all.

    The kernels' int8 is the quietest, since it has a scale for each row. Where the gate leaves even them only a share
    of the work, a scale for each tensor gets about the square of that share, and the other layers stay in float.
    """
    share = min(situation.int8_share(MIXED_NAME) ** 2, _MOST_SHARE) if has_timed_kernels(situation) else 1.0
    return share * in_int8 + (1 - share) * in_float


def saved_by_int8(situation: Situation, kinds: tuple[str, ...] = _PRODUCTS) -> float | None:
    """The most that int8 takes off the plain graph's time in these operators. None without a profile."""
    if not (shares := situation.operator_shares(PLAIN_NAME)):
        return None
    return situation.measure(PLAIN_NAME) * sum(shares.get(kind, 0) for kind in kinds) * (1 - 1 / _PRODUCT_GAIN)


def are_kernels_sure_to_gain(situation: Situation) -> bool:
    """Whether most of a long call goes on matrix products. A draft could then tell nothing."""
    if situation.request.objective == "size" or situation.measure(PLAIN_NAME) < _SURE_SECONDS:
        return False
    shares = situation.operator_shares(PLAIN_NAME)
    return sum(shares.get(kind, 0) for kind in _PRODUCTS) >= _SURE_SHARE
