"""Choose a device, name it, and ask what it has to spare."""

import os

import psutil
import torch


def available_devices() -> list[str]:
    """The default comes first. MPS is only used when asked for."""
    return ["cuda"] * torch.cuda.is_available() + ["cpu"] + ["mps"] * torch.backends.mps.is_available()


def get_device(device: str | torch.device | None = None) -> torch.device:
    """CUDA where there is one, else the CPU. A device that was asked for is never replaced by another."""
    choices = available_devices()
    kind, _, index = str(device or choices[0]).lower().partition(":")
    count = torch.cuda.device_count() if kind == "cuda" else 1
    if kind not in choices or (index and not (index.isdigit() and int(index) < count)):
        raise ValueError(f"This machine has no device {str(device)!r}. Choose one of: {', '.join(choices)}.")
    return torch.device(kind, int(index)) if index and kind == "cuda" else torch.device(kind)


def describe_device(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available


def cores() -> int:
    """As many as torch may use, so OMP_NUM_THREADS and a cluster job's share are respected."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(torch.get_num_threads(), allowed)
