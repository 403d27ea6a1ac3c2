"""All that `load`, `predict` and `serve` need. It imports nothing else of modelport's, so it can be deployed alone."""

from modelport.runtime.system.forks import watch_forks
from modelport.runtime.system.telemetry import switch_off_telemetry

VERSION = "0.1.0"

switch_off_telemetry()
watch_forks()
