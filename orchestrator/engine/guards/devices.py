"""This module tells kinds of device apart. Their rounding and their random numbers may differ."""

import torch


def device_kind(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.backends.cpu.get_cpu_capability()
