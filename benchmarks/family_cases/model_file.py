"""A network of the catalogue as a model file, for the command."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))


def get_model(network: str, data: Path):
    from family_cases import catalogue, prepare

    return prepare.open_source(next(each for each in catalogue.NETWORKS if each.name == network), data)[0]
