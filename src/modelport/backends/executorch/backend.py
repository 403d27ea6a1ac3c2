"""ExecuTorch programs that run on XNNPACK, lowered from a verified torch.export program."""

from modelport.build.core.table import Backend, Format, Step
from modelport.runtime.engines.table import EXECUTORCH

_HERE = "modelport.backends.executorch"

BACKEND = Backend(
    "executorch",
    (
        Format("executorch", "executorch", ".pte", ("fp32", "int8"), alone=True),
        Step("executorch", f"{_HERE}.lower:run", EXECUTORCH, "pt2", "executorch"),
        Step("executorch-int8", f"{_HERE}.int8:run", EXECUTORCH, "pt2", "executorch", True, precision="int8"),
    ),
    rank=70,
    planner=f"{_HERE}.plans:ExecuTorchPlanner",
    libraries=("executorch", "torchao"),
)
