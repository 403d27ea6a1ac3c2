"""Turn a trained model into the fastest deployable artifact that is checked to give the same answers."""

from modelport.core.telemetry import switch_off_telemetry as _switch_off_telemetry

_switch_off_telemetry()
