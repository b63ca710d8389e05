"""A run's figures, through Ray's Prometheus endpoint. Ray puts `ray_` before each name."""

from collections.abc import Mapping

from ray.util.metrics import Gauge

MEANINGS = {
    "step": "The last finished step",
    "loss": "Its loss",
    "eval_loss": "The last loss on held-out data",
    "tokens_per_second": "Of the whole run, in the last step",
    "mfu": "The model's arithmetic as a share of the GPUs' peak",
    "peak_memory_gib": "Of the fullest GPU",
    "gpus": "In use",
    "goodput": "The share of the time since the start that went into steps which were kept",
    "recoveries": "Failures survived since the start",
}


class Gauges:
    def __init__(self, run: str) -> None:
        self._gauges = {
            name: Gauge(f"orchestrator_{name}", meaning, ("run",)).set_default_tags({"run": run})
            for name, meaning in MEANINGS.items()
        }

    def set(self, figures: Mapping[str, float]) -> None:
        for name in self._gauges.keys() & figures.keys():
            self._gauges[name].set(figures[name])
