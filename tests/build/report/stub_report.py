"""A report with one candidate of each fate."""

from dataclasses import replace

from modelport.build.core.fidelity import OutputFidelity
from modelport.build.core.report import Branch, Candidate, EntryInfo, Report, SourceInfo, TaskMetric
from modelport.runtime.core.signature import Axis, Signature, TensorSpec
from modelport.runtime.system.cpu import Cpu

FROZEN = 'output "logits" is wrong at ids[1, 9] (max error 0.41, allowed 2e-5).\n  Use --to ts-script.'
OPERATORS = {"DynamicQuantizeMatMul": 9.1, "Attention": 2.6, "Gelu": 1.2, **{f"Op{n}": 0.4 / n for n in range(1, 13)}}


def timed(name, status, latency, megabytes, snr, reason=None, **more):
    fidelity = (OutputFidelity("logits", snr, 10 ** (-snr / 20), 1.0 if snr > 40 else 0.9954),)
    return Candidate(
        name, "onnx", "fp32", status, reason, latency, None, 41 / latency, 1000 / latency, megabytes * 10**6, fidelity,
        **more,
    )  # fmt: skip


def crowd(latency=10, spread=0.4):
    """Twelve long names in the two clusters that a real race gives: the quantized and the exact."""
    ways = ("", "-shaped", "-static", "-blockwise", "-static-careful", "-static-careful-shaped")
    quantized = [timed(f"onnx-int8{way}", "verified", latency + spread * n, 67, 35 - n) for n, way in enumerate(ways)]
    names = ("onnx-fp32", "onnx-fp32-fused", "onnx-fp32-fused-shaped", "openvino-fp32", "ts-trace-fp32", "pt2-fp32")
    exact = [timed(name, "verified", 19 + spread * n, 268, 130 - n) for n, name in enumerate(names)]
    return replace(REPORT, candidates=(*exact, *quantized))


def entry(name="forward", inputs=("input_ids", "attention_mask"), branches=()):
    signature = Signature(
        tuple(TensorSpec(tensor, "int64", ("batch", "tokens")) for tensor in inputs),
        (TensorSpec("logits", "float32", ("batch", 2)),),
        {"batch": Axis(probed=(1, 3)), "tokens": Axis(1, 512, (4, 9, 55))},
    )
    return EntryInfo(name, signature, 12, {"calibration": 64, "hold-out": 400}, branches, operator_ms=OPERATORS)


REPORT = Report(
    chosen="onnx-int8",
    source=SourceInfo("hf:example/sentiment", "torch", 41.0, 24.4, 268_000_000),
    candidates=(
        timed(
            "onnx-int8", "verified", 14.2, 67, 27.3,
            metric=TaskMetric("accuracy", 0.905, 0.872, 0.93, 0.91, 400), steps=("dynamo", "fuse", "quantize"),
        ),
        timed("onnx", "verified", 29.0, 268, 128.4, "2.04x slower than onnx-int8"),
        timed("openvino", "verified", 28.5, 268, 126.0, "2.01x slower than onnx-int8"),
        timed("ts-script", "verified", 39.8, 268, 200, "2.80x slower than onnx-int8"),
        timed("openvino-int8-static", "rejected", 11.9, 68, 12.1, "12.1 dB SNR; the gate asks for 20"),
        Candidate("ts-trace", "ts-trace", "fp32", "rejected", FROZEN),
        Candidate("pt2", "pt2", "fp32", "failed", "the torch worker crashed with SIGSEGV"),
        Candidate("openvino-bf16", "openvino", "bf16", "skipped", "this CPU has no bf16"),
    ),
    entries=(entry(branches=(Branch("model.py", 31, "if x.max() > 1:", "values"),)),),
    cpu=Cpu("Test CPU", "x86_64", ("avx2",)),
    threads=2,
    warnings=("axis tokens was narrowed",),
    output="out",
)  # fmt: skip
