"""The candidates that TensorFlow and TensorFlow Lite run."""

from collections.abc import Iterator

from modelport.build.core.plan import Plan, exact_plan
from modelport.build.search.planner import Planner

_SAVED_MODEL_GAIN = 1.2  # It runs the graph that the source is timed on.


class TensorFlowPlanner(Planner):
    def search_plans(self) -> Iterator[Plan]:
        yield exact_plan("tf-savedmodel", 70, self.situation.source_measure / _SAVED_MODEL_GAIN)
        yield exact_plan("tflite", 71)
        yield from self.lossy_if_asked("tflite")
