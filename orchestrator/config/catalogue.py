"""The GPUs that the planner knows: the shipped ones, and those of a user's file."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import yaml

from orchestrator.config.schema import Count, NonNegative, Positive
from orchestrator.config.values import CONF, build_record, nearest
from strategies import UserError

FP32_OF_TENSOR = 1 / 16
"""Assumed where the cores or the clock are not known."""


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gb: Positive
    tensor_tflops: Positive
    memory_gb_s: Positive
    product: str | None = None
    """The words by which the driver's name for it is recognised."""
    nvlink_gb_s: NonNegative = 0.0
    nvlink_gpus: Count | None = None
    pcie_gb_s: Positive = 32.0
    network_gbps: Positive = 12.5
    bf16: bool = True
    cuda_cores: Count | None = None
    tensor_cores: Count | None = None
    rt_cores: Count | None = None
    boost_mhz: Positive | None = None
    watts: Positive | None = None
    slots: Positive | None = None

    @property
    def fp32_tflops(self) -> float:
        if self.cuda_cores and self.boost_mhz:
            return self.cuda_cores * self.boost_mhz * 2 / 1e6  # a fused multiply-add is two
        return self.tensor_tflops * FP32_OF_TENSOR


class Catalogue:
    def __init__(self, own_file: str | None = None) -> None:
        self._gpus = _shipped() | (_read(Path(own_file)) if own_file else {})

    def __getitem__(self, name: str) -> Gpu:
        if name not in self._gpus:
            alike = [known for known in self._gpus if known.startswith(name.lower())]
            raise UserError(
                f"There is no GPU named {name}. {nearest(name.lower(), alike or self._gpus)}\n"
                f"Choose from: {', '.join(self._gpus)}. For others, set cluster.catalogue."
            )
        return self._gpus[name]

    def recognise(self, product: str, memory: int) -> Gpu | None:
        """From the driver's name and bytes. ECC takes up to a tenth, and a MIG slice far more."""
        matches = (
            gpu
            for gpu in reversed(self._gpus.values())
            if gpu.product and _words(gpu.product) <= _words(product)
            if 0.88 < memory / 2**30 / gpu.memory_gb < 1.05
        )
        return next(matches, None)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


@cache
def _shipped() -> dict[str, Gpu]:
    return _read(CONF / "gpus.yaml")


def _read(path: Path) -> dict[str, Gpu]:
    try:
        entries = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read the catalogue {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"The catalogue {path} is not YAML: {error}") from None
    if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
        raise UserError(
            f"The catalogue {path} must map each GPU's name to its figures, as in\n"
            "my_gpu: {memory_gb: 24, tensor_tflops: 165, memory_gb_s: 1008}"
        )
    return {
        str(name): build_record(Gpu, entry | {"name": str(name)}, f"{name} in {path}")
        for name, entry in entries.items()
    }
