import json

import h5py
import pytest

from modelport.build.examine.describe import describe
from modelport.runtime.core.errors import InputError


@pytest.mark.parametrize("function", ["load_library", "io.write_file", "keras.utils.get_file"])
def test_a_keras_file_cannot_call_what_is_no_operator(tmp_path, function):
    layer = {"class_name": "TFOpLambda", "config": {"function": function}}
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.attrs["model_config"] = json.dumps({"class_name": "Functional", "config": {"layers": [layer]}})
        file.attrs["keras_version"] = "2.15.0"
    with pytest.raises(InputError, match=f"a call of {function}"):
        describe(tmp_path / "model.h5")
