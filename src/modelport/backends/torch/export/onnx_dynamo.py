"""PyTorch to ONNX through torch.export."""

import torch

from modelport.backends.onnx.finish import finish, output_names
from modelport.backends.torch.export.blame import attempt
from modelport.backends.torch.export.gradients import takes_gradients
from modelport.backends.torch.export.pt2 import capture
from modelport.backends.torch.source.entry import TorchEntry
from modelport.build.core.job import Built, Job


def run(job: Job, entry: TorchEntry) -> Built:
    with attempt(job, entry) as found:
        if job.options.get("repair") == "gradients" and not takes_gradients(job, entry):
            return Built(declined="the model takes no gradient")
        program, note = capture(job, entry, found, as_tuple=True)
        if job.options.get("repair") == "operators" and not note:
            return Built(declined="no operator needs replacing")
        exported = torch.onnx.export(
            program,
            input_names=job.signature.input_names,
            output_names=output_names(job.signature),
            opset_version=job.options["opset"],
            verbose=False,
        )
        assert exported is not None
        found.warnings = finish(exported.model, job)
    return found.built(f"dynamo exporter{note}")
