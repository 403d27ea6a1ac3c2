"""A network of the catalogue as a model file, for the command. Any release can run it."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))


def get_model(network: str, data: Path):
    from family_cases import catalogue

    return catalogue.open_source(next(each for each in catalogue.NETWORKS if each.name == network), data)[0]
