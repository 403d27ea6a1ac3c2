"""The CPUs that `--target` names, for which QEMU stands in."""

from modelport.build.core.table import Backend, Platform
from modelport.runtime.system.cpu import Cpu

_HERE = "modelport.backends.qemu"

ARM64 = Platform(
    "arm64",
    f"{_HERE}.arm",
    purpose="QEMU with an ARM Python and ONNX Runtime, for --target arm64",
    cpu=Cpu("Neoverse-N1", "aarch64", ("asimddp",)),
    formats=("onnx",),
    kernels_path="neon-dot",
    is_emulated=True,
)
AVX2 = Platform(
    "x86-avx2",
    f"{_HERE}.avx2",
    purpose="QEMU, for --target x86-avx2",
    cpu=Cpu("Haswell", "x86_64", ("avx2",)),
    formats=("onnx", "openvino"),
    kernels_path="avx2",
    is_emulated=True,
)

BACKEND = Backend("qemu", (ARM64, AVX2))
