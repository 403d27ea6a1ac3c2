"""A bundle whose artifacts are a few bytes, for tests of the container alone."""

from modelport.runtime.bundle.manifest import (
    FORMAT_VERSION,
    ArtifactRecord,
    EntryRecord,
    Golden,
    Manifest,
    write_manifest,
)
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.signature import Axis, Signature, TensorSpec
from modelport.runtime.system.cpu import Cpu

CPU = Cpu("Test CPU", "x86_64", ("avx2",))
SIGNATURE = Signature(
    (TensorSpec("x", "float32", ("batch", 4)),),
    (TensorSpec("y", "float32", ("batch", 4)),),
    {"batch": Axis(1, 64, (1, 3))},
)


def fill(folder, weights=b"weights"):
    artifacts = []
    for name, format, precision in (
        ("onnx", "onnx", "fp32"),
        ("ov-fp32", "openvino", "fp32"),
        ("ov-int8", "openvino", "int8"),
    ):
        model, golden = f"{name}/forward.bin", Golden("forward", f"golden/{name}.npz")
        for path in (folder / model, folder / golden.path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(weights)
        artifacts.append(
            ArtifactRecord(name, format, precision, format, "verified", {"forward": model}, {}, (golden,), (CPU,))
        )
    (folder / "étiquettes 1.txt").write_text("cat")
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        source="model.py",
        default="ov-int8",
        fallback="onnx",
        entries={"forward": EntryRecord(SIGNATURE, {"y": "x"})},
        artifacts=tuple(artifacts),
        gate=Gate(scores=("y",)),
        threads=2,
        cpu=CPU,
        versions={"modelport": "0.1.0"},
        constants={"sos": 1},
        assets=("étiquettes 1.txt",),
    )
    return write_manifest(folder, manifest)
