"""The int8 step for OpenVINO: a quick draft, or the real artifact from NNCF."""

import openvino

from modelport.backends.openvino import int8_draft
from modelport.build.core.job import Built, Job


def run(job: Job) -> Built:
    assert job.parent is not None
    model = openvino.Core().read_model(job.parent)
    if not any(node.get_type_name() in int8_draft.LAYERS for node in model.get_ops()):
        return Built(declined="the graph has no convolution or matrix product")
    if job.draft:
        return int8_draft.build(job, model)
    from modelport.backends.openvino import int8_nncf  # NNCF takes seconds to import.

    return int8_nncf.build(job, model)
