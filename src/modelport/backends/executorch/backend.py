"""ExecuTorch programs that run on XNNPACK, lowered from a verified torch.export program."""

from modelport.build.core.table import Backend, Format, Need, Step

_HERE = "modelport.backends.executorch"
_NEEDS = (Need("executorch", "executorch"), Need("torch", "executorch"))

BACKEND = Backend(
    "executorch",
    (
        Format(
            "executorch",
            "modelport.runtime.engines.torch.executorch",
            _NEEDS,
            "executorch",
            ".pte",
            ("fp32", "int8"),
            alone=True,
        ),
        Step("executorch", f"{_HERE}.lower:run", _NEEDS, "pt2", "executorch"),
        Step("executorch-int8", f"{_HERE}.int8:run", _NEEDS, "pt2", "executorch", True, precision="int8"),
    ),
    rank=70,
    planner=f"{_HERE}.plans:ExecuTorchPlanner",
    libraries=("executorch", "torchao"),
)
