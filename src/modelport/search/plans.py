"""Which candidates to try, and in what order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from modelport.core.request import Request
from modelport.core.table import Format, Step, records
from modelport.reference.evidence import EntryReference


@dataclass(frozen=True)
class Move:
    """One step of the table, with its options."""

    step: str
    options: dict[str, Any] = field(default_factory=dict)


Chain: TypeAlias = tuple[Move, ...]


@dataclass(frozen=True)
class Plan:
    """With no `base`, the chain comes from the format's ladder. Otherwise it is that of the candidate named, and
    then the first of `endings` that passes the gate. `options` are the runtime's. A plan with `if_rejected` is tried
    only after that candidate has missed the gate. One that `is_interim` is verified only for another to start from.
    `cannot_run` says why an artifact is only built, and left `not-run`.
    """

    name: str
    format: str
    precision: str = "fp32"
    base: tuple[str, ...] = ()
    endings: tuple[Chain, ...] = ((),)
    options: dict[str, Any] = field(default_factory=dict)
    if_rejected: str | None = None
    is_interim: bool = False
    cannot_run: str | None = None

    @property
    def on_gpu(self) -> bool:
        return self.options.get("device") == "cuda"


_REPAIRS = {
    "onnx": (
        ("onnx-legacy", None),  # Several times quicker than the other exporter, and its graphs run no slower.
        ("onnx-legacy", "operators"),
        ("onnx-legacy", "python"),
        ("onnx-dynamo", None),
        ("onnx-dynamo", "operators"),
        ("onnx-legacy", "busiest"),
        ("onnx-legacy", "script-parts"),
        ("onnx-legacy", "script"),
        ("onnx-dynamo", "strict"),
    ),
    "ts-trace": (("ts-trace", None), ("ts-trace", "python"), ("ts-trace", "script-parts"), ("ts-trace", "script")),
    "pt2": (("pt2", None), ("pt2", "strict")),
}


def ladder(format: str, evidence: EntryReference, opset: int) -> list[Chain]:
    """Every way from the source to an exact artifact of this format, the plainest first."""
    steps = records(Step).values()
    direct: list[Chain] = [(Move(s.name),) for s in steps if (s.takes, s.gives) == (evidence.framework, format)]
    if evidence.framework == "onnx-file" and format == "onnx":
        return [(Move("onnx-copy"),), (Move("onnx-copy", {"untouched": True}),)]
    if evidence.framework == "torch" and format in _REPAIRS:
        code = evidence.code
        needs: dict[str, dict[str, Any]] = {
            "python": {"files": code.files, "settled": code.settled},
            "script-parts": {"unsettled": code.unsettled},
        }
        needs["busiest"] = needs["python"]
        common = {"opset": opset} if format == "onnx" else {}
        ours = [(Move(step, {"repair": r, **common, **needs.get(r or "", {})}),) for step, r in _REPAIRS[format]]
        return [*ours, *(chain for chain in direct if chain[0].step not in dict(_REPAIRS[format]))]
    if format == "paddle" and direct:  # A .pdmodel comes first, since int8 and Paddle-Lite take no other program.
        traced = [(Move("paddle-save", {"legacy": True}),)] if evidence.framework == "paddle-layer" else []
        return [(*direct[0], Move("paddle-legacy")), *traced, *direct]
    if format == "onnx":
        saved = [chain for chain in ladder("paddle", evidence, opset)[::-1] if len(chain) == 1]
        converted = [(*chain, Move("paddle-onnx", {"opset": opset})) for chain in saved]
        return [*((Move(chain[0].step, {"opset": opset}),) for chain in direct), *converted]
    starts = ("onnx", "tf-savedmodel", "paddle")
    onward = [step for step in steps if step.takes in starts and step.takes != step.gives == format]
    return direct + [(*chain, Move(step.name)) for step in onward for chain in ladder(step.takes, evidence, opset)]


def exact_plan(format: str) -> Plan:
    return Plan(f"{format}-fp32", format)


FUSED = Plan("onnx-fp32-fused", "onnx", base=("onnx-fp32",), endings=((Move("fuse"),),))
_CAREFUL_DB = 4.0  # How far above the gate a second search aims.
_DYNAMIC, _STATIC, _BLOCKWISE = (Move("int8-dynamic"),), (Move("int8-static"),), (Move("int8-blockwise"),)
_NNCF, _NNCF_WEIGHTS = (Move("int8-nncf"),), (Move("int8-nncf", {"weights_only": True}),)


def lossy_plan(format: str, precision: str, convolutional: bool) -> Plan:
    """The one candidate of this format and precision that `export` writes."""
    name, base = f"{format}-{precision}", (f"{format}-fp32",)
    if format == "onnx":
        int8 = (_STATIC, _DYNAMIC, _BLOCKWISE) if convolutional else (_DYNAMIC, _BLOCKWISE, _STATIC)
        return Plan(name, format, precision, base, int8 if precision == "int8" else ((Move(precision),),))
    if format == "paddle":
        return Plan(name, format, precision, base, ((Move("int8-paddle"),),), {"int8": True})
    if format == "openvino" and precision != "fp16":
        endings, options = ((_NNCF, _NNCF_WEIGHTS), {}) if precision == "int8" else (((),), {"compute": "bf16"})
        return Plan(name, format, precision, base, endings, options)
    return Plan(name, format, precision, base, ((Move("", {"precision": precision}),),))


def extend(chain: Chain, ending: Chain) -> Chain:
    """A move with no step adds its options to the chain's last one."""
    for move in ending:
        chain = (*chain, move) if move.step else (*chain[:-1], Move(chain[-1].step, chain[-1].options | move.options))
    return chain


def search_plans(request: Request, convolutional: bool, has_bf16: bool) -> Iterator[Plan]:
    """What `optimize` tries after plain ONNX: the likeliest winners first, since the budget may not reach the rest."""
    dynamic = Plan("onnx-int8", "onnx", "int8", (FUSED.name, "onnx-fp32"), (_DYNAMIC,))
    static = Plan("onnx-int8-static", "onnx", "int8", ("onnx-fp32",), (_STATIC,))
    nncf = Plan("openvino-int8", "openvino", "int8", ("openvino-fp32",), (_NNCF,))
    yield FUSED
    if request.objective == "size" or request.gate.max_drop is not None:
        yield exact_plan("openvino")
    if request.objective == "size":
        tables = (Move("int8-blockwise", {"embeddings": True}),)
        yield Plan("onnx-int8-blockwise", "onnx", "int8", ("onnx-fp32",), (tables,))
        yield Plan("openvino-int8-weights", "openvino", "int8", ("openvino-fp32",), (_NNCF_WEIGHTS,))
    if request.gate.max_drop is not None:  # The task metric decides, so no layer need stay in float for the SNR's sake.
        for plan in (nncf, static) if convolutional else (dynamic,):
            whole = (Move(plan.endings[0][0].step, {"margin_db": -200}),)
            yield Plan(f"{plan.name}-full", plan.format, "int8", plan.base, (whole,))
    first = static if convolutional else dynamic
    careful = (Move(first.endings[0][0].step, {"margin_db": _CAREFUL_DB}),)
    yield from (first, Plan(f"{first.name}-careful", "onnx", "int8", first.base, (careful,), if_rejected=first.name))
    yield exact_plan("openvino")
    if has_bf16 or "bf16" in request.precisions:
        yield lossy_plan("openvino", "bf16", convolutional)
    if has_bf16 and "bf16" in (request.precisions or ("bf16",)):  # The layers that stay in float take half the time.
        rest = {"compute": "bf16"}
        nncf = Plan("openvino-int8-bf16", "openvino", "int8", nncf.base, ((Move("int8-nncf", rest),),), rest)
    if convolutional:
        yield nncf
    yield TUNE
    yield from (dynamic,) if convolutional else (nncf,)
    if request.objective != "size" and not convolutional:
        yield Plan("onnx-int8-blockwise", "onnx", "int8", (FUSED.name, "onnx-fp32"), (_BLOCKWISE,))
    on_cpu = {name: format for name, format in records(Format).items() if not format.gpu and name != "paddle-lite"}
    others = [format for format in on_cpu if format not in ("onnx", "openvino")]
    yield from map(exact_plan, others)
    # On a CPU these seldom win on speed, so they are tried only for size, or when asked for.
    for format, record in on_cpu.items():
        for precision in record.precisions[1:]:
            planned = (format in ("onnx", "openvino") and precision == "int8") or (format, precision) == (
                "openvino",
                "bf16",
            )
            for_size = request.objective == "size" and precision == "fp16" and format not in others
            if not planned and (
                for_size or precision in request.precisions or (format in others and format in request.formats)
            ):
                yield lossy_plan(format, precision, convolutional)
    yield TUNE


TUNE = Plan("", "")  # Stands for trying other runtime options on whichever candidate leads at that point.


def tuning_plans(
    leader: Plan, entries: tuple[EntryReference, ...], request: Request
) -> Iterator[tuple[str, dict[str, Any]]]:
    """A suffix for the name, and the runtime options to add."""
    if leader.on_gpu:
        return
    fixed = {entry.name: entry.fixed_sizes for entry in entries if entry.fixed_sizes}
    if fixed and leader.format in ("onnx", "openvino") and "specialize" not in leader.options:
        yield "shaped", {"specialize": fixed}
    fewer = [count for count in dict.fromkeys((request.threads // 2, 1)) if 0 < count < request.threads]
    if request.objective == "throughput":
        yield from ((f"{count}s", {"streams": count}) for count in fewer if not leader.name.endswith(f"-{count}s"))
    elif "threads" not in leader.options and sum(entry.seconds_per_call for entry in entries) < 0.05:
        yield from ((f"{count}t", {"threads": count}) for count in fewer)
