"""The words in which a manifest and a report give an artifact's verdict, and what was optimized."""

from typing import Literal, TypeAlias

Status: TypeAlias = Literal["verified", "rejected", "failed", "not-run", "unjudged", "skipped"]
Objective: TypeAlias = Literal["latency", "throughput", "size"]
