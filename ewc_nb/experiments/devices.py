"""Choose a device, name it, and ask what it has to spare."""

import os
import subprocess
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import joblib
import psutil
import torch

Device = str | torch.device | None
CONTAINER_LIMITS = (  # on memory, in the two versions of Linux's cgroups
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
# Only torch's own allocator for a card raises OutOfMemoryError. The others raise a RuntimeError with these words.
OUT_OF_MEMORY = (
    "out of memory",  # MPS, and CUDA's driver
    "ALLOC_FAILED",  # cuBLAS, and cuDNN 8
    "ALLOCATION_FAILED",  # cuDNN 9
    "unable to find an engine",  # cuDNN, when no algorithm's workspace fits
    "Unable to find a valid cuDNN algorithm",
    "can't allocate memory",  # the CPU
    "not enough memory",  # the CPU on Windows
)


def count_devices(kind: str) -> int:
    module: Any = getattr(torch, kind, None)  # torch.cuda, torch.mps, torch.xpu and so on
    return module.device_count() if hasattr(module, "device_count") and module.is_available() else 0


def available_devices() -> list[str]:
    """The kinds of device here. The default comes first: CUDA, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    kinds = dict.fromkeys(["cuda", "cpu", "mps", *([accelerator.type] if accelerator else [])])
    return [kind for kind in kinds if count_devices(kind)]


@cache
def check_works(device: torch.device) -> None:
    """Raise unless the device can compute. torch lists a card even if it has no kernels for it."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        if "no kernel image" in cause:
            cause = f"the card is too old or too new for this build of torch {torch.__version__} ({cause})"
        raise ValueError(
            f'{device} cannot compute: {cause}. To use the CPU, set device="cpu", or pass --device cpu.'
        ) from error


@cache
def unusable_card() -> str:
    """What to say if the driver lists an NVIDIA card that torch cannot use, and that the user has not hidden."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
    name, _, driver = listed.partition("\n")[0].rpartition(", ")
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    return (
        f"This machine has a GPU ({name}, driver {driver}), but torch {torch.__version__} cannot use it. It {build}. "
        "Update the driver, or install a torch that suits it: https://pytorch.org/get-started/locally/."
    )


def get_device(device: Device = None) -> torch.device:
    """The torch.device of this name. A device that this machine lacks is an error, and is never replaced by another.

    device: such as "cpu", "cuda" or "mps". None is CUDA where there is one, and otherwise the CPU.
    """
    choices = available_devices()
    kind, _, index = str(device or choices[0]).lower().partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= count_devices(kind) or kind == "accelerator":
        problem = f"This machine has no device {str(device)!r}. Choose one of: {', '.join(choices)}."
        raise ValueError((kind == "cuda" and unusable_card()) or problem)
    if device is None and unusable_card():
        warnings.warn(f'{unusable_card()} Using the CPU. To choose that yourself, set device="cpu".', stacklevel=1)
    if kind in ("cuda", "xpu") and not index:
        index = str(getattr(torch, kind).current_device())  # another thread would have its own current card
    found = torch.device(kind, int(index)) if index and kind != "cpu" else torch.device(kind)
    check_works(found)
    return found


def describe_device(device: torch.device) -> str:
    """Its kind, and the card's name if it has one."""
    module = torch.get_device_module(device)
    return f"{device.type} ({module.get_device_name(device)})" if hasattr(module, "get_device_name") else device.type


def free_memory(device: torch.device) -> int:
    """The bytes that we may still use. A device that cannot tell, such as MPS, shares the host's memory."""
    module = torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):
        cached_by_torch = module.memory_reserved(device) - module.memory_allocated(device)
        return module.mem_get_info(device)[0] + cached_by_torch
    free = psutil.virtual_memory().available
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limit = int(path.read_text())
            free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in OUT_OF_MEMORY)


def cores() -> int:
    """How many cores to use. It respects OMP_NUM_THREADS, a cluster job's share and a container's quota."""
    return min(torch.get_num_threads(), joblib.cpu_count())
