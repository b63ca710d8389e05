"""Ray calls `without_telemetry` in each new process of the torchft peer."""

import sys
from types import ModuleType


def without_telemetry() -> None:
    """Replaces torchft's log exporter, which cannot be imported with OpenTelemetry 1.46."""
    module = sys.modules["torchft.otel"] = ModuleType("torchft.otel")
    vars(module)["setup_logger"] = lambda _name: None
