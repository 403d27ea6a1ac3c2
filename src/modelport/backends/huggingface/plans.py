"""The routes that give a language model a KV cache."""

from modelport.build.core.plan import Move, Route
from modelport.build.reference.code import Code
from modelport.build.search.planner import Planner
from modelport.build.sources.source import LANGUAGE_MODEL


class PretrainedPlanner(Planner):
    @staticmethod
    def routes(framework: str, format: str, code: Code) -> list[Route]:
        if (framework, format) != (LANGUAGE_MODEL, "onnx"):
            return []
        python = {"repair": "python", "files": code.files, "settled": code.settled}
        dynamo = {"exporter": "dynamo"}, {"exporter": "dynamo", "repair": "operators"}  # Experts need the second.
        return [(Move("onnx-decoder", options),) for options in ({"repair": None}, python, *dynamo)]
