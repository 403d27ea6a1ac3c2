"""Triton's OpenVINO backend takes -1 in a config only for a dimension that has no upper bound."""

from typing import Any

import numpy as np
import openvino
from openvino import opset8 as opset

_NO_BOUND = -1


def lift_bounds(model: Any) -> bool:
    """Leave none on the inputs and outputs. Tells whether there were any."""
    changed = False
    for parameter in filter(lambda each: _is_bounded(each.output(0)), model.get_parameters()):
        parameter.set_partial_shape(openvino.PartialShape(_fixed_sizes(parameter.output(0))))
        changed = True
    model.validate_nodes_and_infer_types()
    for result in filter(lambda each: _is_bounded(each.input_value(0)), model.get_results()):
        value, names = result.input_value(0), result.output(0).get_names()
        unbounded = _hiding_bounds(value)
        value.get_tensor().set_names(value.get_names() - names)
        result.input(0).replace_source_output(unbounded)
        unbounded.get_tensor().set_names(names)
        changed = True
    model.validate_nodes_and_infer_types()
    return changed


def _is_bounded(value: Any) -> bool:
    shape = value.get_partial_shape()
    return shape.rank.is_static and any(size.is_dynamic and size.get_max_length() != _NO_BOUND for size in shape)


def _fixed_sizes(value: Any) -> list[int]:
    return [size.get_length() if size.is_static else -1 for size in value.get_partial_shape()]


def _hiding_bounds(value: Any) -> Any:
    """The same tensor. An output's bounds are inferred anew at each reading, but not through a ReLU of its shape."""
    hidden = opset.relu(opset.shape_of(value))
    sizes = [
        opset.gather(hidden, np.array([axis]), np.array(0)) if size == -1 else opset.constant(np.array([size]))
        for axis, size in enumerate(_fixed_sizes(value))
    ]
    return opset.reshape(value, opset.concat(sizes, 0), special_zero=False).output(0)
