"""Where a model runs, and in which precision."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...system.errors import InputError, first_line, require_choice
from ...system.memory import free_memory

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
COPY_IN_BACKGROUND = {"cuda"}
"""The kinds of device that copy to and from pinned memory while the host goes on."""


def launch_rank() -> tuple[int, int]:
    """This process's rank and the number of ranks, as torchrun sets them."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def own_cores() -> int:
    """This process's share of the machine's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // ranks_here(), 1)


def ranks_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def choose_device(name: str | None) -> torch.device:
    """The named device, or else the best. Under torchrun each rank has its own GPU."""
    name = best_device() if name is None else name
    if name == "cuda" and torch.cuda.is_available():
        name = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    try:
        torch.zeros(1, device=name).cpu()
    except Exception as error:
        raise InputError(f"Cannot use the device {name!r} ({first_line(error)}). Try --device cpu.") from None
    return torch.device(name)


def choose_dtype(name: str | None, checkpoint: object, device: torch.device) -> torch.dtype:
    """The named dtype, or else the checkpoint's if the device has hardware for it, or else float32."""
    if name is not None:
        require_choice("dtype", name, DTYPES)
        return DTYPES[name]
    if checkpoint == torch.float16 and device.type != "cpu":
        return torch.float16
    if checkpoint == torch.bfloat16 and has_bfloat16(device):
        return torch.bfloat16
    return torch.float32


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return True


def fuses_grouped_queries(device: torch.device, dtype: torch.dtype) -> bool:
    """On a GPU only FlashAttention does, which needs 16 bits and an Ampere card or later."""
    if device.type == "cpu":
        return True
    recent = device.type != "cuda" or (
        torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )
    return recent and dtype != torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def free_bytes(device: torch.device) -> int:
    backend: Any = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):  # it shares the host's memory
        return free_memory()
    cached = backend.memory_reserved(device) - backend.memory_allocated(device)
    return backend.mem_get_info(device)[0] + cached


def runs_ahead(device: torch.device) -> bool:
    """Whether the host queues work for the device, and must not wait for it."""
    return device.type != "cpu"


def pinned(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.pin_memory() if device.type in COPY_IN_BACKGROUND else tensor


def to_device(values: np.ndarray | torch.Tensor | Sequence[int], device: torch.device) -> torch.Tensor:
    """From the host. A plain copy, or an index that is left there, would wait for all of a GPU's queued work."""
    if not isinstance(values, torch.Tensor):
        values = torch.from_numpy(
            np.ascontiguousarray(values, None if isinstance(values, np.ndarray) else int)
        )
    return pinned(values, device).to(device, non_blocking=device.type in COPY_IN_BACKGROUND)


def copy_to_host(source: torch.Tensor, target: torch.Tensor) -> Callable[[], None]:
    """Begin a copy into `pinned` memory. Any thread can wait for it, by calling what this returns."""
    if source.device.type not in COPY_IN_BACKGROUND:
        target.copy_(source)
        return lambda: None
    backend: Any = torch.get_device_module(source.device)
    target.copy_(source, non_blocking=True)
    copied = backend.Event(blocking=True)
    copied.record(backend.current_stream(source.device))
    return copied.synchronize


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has a type for it."""
    words = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )
