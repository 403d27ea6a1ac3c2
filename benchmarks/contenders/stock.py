"""What a team's own script would make: a plain export, OpenVINO from it, and ONNX Runtime's dynamic int8."""

import sys
from pathlib import Path

import torch
from common import Builder

sys.path.insert(0, str(Path(__file__).parents[1]))
import subjects

builder = Builder()
model = subjects.load_eager(subjects.Subject(**builder.subject))
calls = builder.calibration()
example = {name: torch.from_numpy(array) for name, array in calls[0].items()}
outputs = list(model(**example))


def varies(name, axis):
    is_batch = axis == 0 and builder.subject["hub"] is not None
    return is_batch or len({call[name].shape[axis] for call in calls}) > 1


axes = {
    name: {axis: f"axis_{axis}" for axis in range(array.ndim) if varies(name, axis)} for name, array in example.items()
}


class Positional(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = model

    def forward(self, *tensors):
        return tuple(self.model(**dict(zip(example, tensors, strict=True))).values())


with builder.variant("ONNX Runtime fp32") as built:
    arguments = Positional().eval(), tuple(example.values()), builder.plain
    names = {"input_names": list(example), "output_names": outputs, "opset_version": 18}
    try:  # The legacy exporter's graphs are the faster of the two, where it works.
        torch.onnx.export(*arguments, dynamo=False, dynamic_axes=axes, **names)
    except Exception:
        shapes = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes.values())
        torch.onnx.export(*arguments, dynamic_shapes=(shapes,), external_data=False, **names)
    built(builder.plain)

with builder.variant("OpenVINO fp32") as built:
    import openvino

    openvino.save_model(openvino.convert_model(builder.plain), builder.out / "plain.xml", compress_to_fp16=False)
    built(builder.out / "plain.xml")

for name, options in (
    ("defaults", {}),
    ("7-bit", {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": True}),
):
    with builder.variant(f"ONNX Runtime dynamic int8, {name}") as built:
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(builder.plain, builder.out / f"{name}.onnx", **options)
        built(builder.out / f"{name}.onnx")
builder.finish()
