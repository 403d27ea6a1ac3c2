"""A Python-based backend for the real Triton server, in the place of NVIDIA's ONNX backend, which has no wheel."""

import json
from pathlib import Path

import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        path = Path(triton.get_model_dir()) / "model.onnx"
        self.session = onnxruntime.InferenceSession(path / "model.onnx" if path.is_dir() else path)
        self.outputs = [port["name"] for port in json.loads(args["model_config"])["output"]]

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        arrays = self.session.run(self.outputs, {tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
        return triton.InferenceResponse(list(map(triton.Tensor, self.outputs, arrays)))
