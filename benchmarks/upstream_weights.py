"""Seeded random weights for WeNet and DeepFilterNet, in the files that their training writes.

Run it with the interpreter that has them:

python benchmarks/upstream_weights.py wenet OUT --config WENET/examples/aishell/s0/conf/train_u2++_conformer.yaml
python benchmarks/upstream_weights.py deepfilternet OUT [--model deepfilternet2]
"""

import argparse
import configparser
import importlib.util
import sys
from pathlib import Path

import torch

# The sizes of the released DeepFilterNet 2 and 3. Upstream's defaults are those of a smaller, older model.
_RELEASED = {
    "conv_ch": 64,
    "conv_kernel": "1,3",
    "conv_kernel_inp": "3,3",
    "df_gru_skip": "groupedlinear",
    "df_num_layers": 2,
    "df_pathway_kernel_size_t": 5,
    "emb_num_layers": 3,
    "conv_lookahead": 2,
}
_OF_VERSION = {
    "deepfilternet2": {
        "linear_groups": 8,
        "gru_type": "squeeze",
        "df_output_layer": "groupedlinear",
        "dfop_method": "df",
        "df_n_iter": 1,
    },
    "deepfilternet3": {"linear_groups": 16, "enc_linear_groups": 32},
}


def as_if_trained(model):
    """A batch norm that was never trained does nothing, and would hide a fault in folding it."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 1.5)
    return model.state_dict()


def wenet(arguments):
    import yaml
    from wenet.utils.init_model import init_model

    settings = yaml.safe_load(arguments.config.read_text())
    settings |= {"input_dim": 80, "output_dim": arguments.tokens, "cmvn": None}
    (arguments.out / "train.yaml").write_text(yaml.safe_dump(settings))
    torch.save(as_if_trained(init_model(argparse.Namespace(), settings)[0]), arguments.out / "final.pt")


def deepfilternet(arguments):
    sys.modules["df"] = importlib.util.module_from_spec(importlib.util.find_spec("df"))  # As the recipe does.
    from df.config import config
    from df.model import init_model

    settings = configparser.ConfigParser()
    settings["train"], settings["df"] = {"model": arguments.model}, {"df_lookahead": 2}
    settings["deepfilternet"] = _RELEASED | _OF_VERSION[arguments.model]
    with (arguments.out / "config.ini").open("w") as file:
        settings.write(file)
    config.load(str(arguments.out / "config.ini"), allow_defaults=True, allow_reload=True)
    (arguments.out / "checkpoints").mkdir(exist_ok=True)
    torch.save(as_if_trained(init_model()), arguments.out / "checkpoints" / "model_1.ckpt.best")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("project", choices=("wenet", "deepfilternet"))
    parser.add_argument("out", type=Path)
    parser.add_argument("--config", type=Path, help="one of WeNet's training configs")
    parser.add_argument("--tokens", type=int, default=4233)
    parser.add_argument("--model", choices=_OF_VERSION, default="deepfilternet3")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    globals()[arguments.project](arguments)
