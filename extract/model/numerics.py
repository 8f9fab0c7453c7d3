"""The settings of torch that decide a pass's numbers. A notebook or the environment may have changed any."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import backends
from torch.nn.attention import SDPBackend, sdpa_kernel

KERNELS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.OVERRIDEABLE,
    SDPBackend.MATH,
]
"""All but cuDNN's, which makes a plan for each new shape. Nearly every pass has one."""
SHORT_SUMS = (
    "allow_fp16_accumulation",
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
)
_lock, _undo, _holders = threading.Lock(), ExitStack(), 0


@contextmanager
def fixed_numerics(devices: Iterable[torch.device], convolutions: bool = False) -> Iterator[None]:
    """Float32 is float32, sums are kept in it, and nothing is autocast. Afterwards the user's settings are back.

    Most of the settings are the process's, so they stay fixed until the last thread has left. cuDNN's is
    changed only for `convolutions`, since that makes torch's older way of reading it raise.
    """
    global _holders
    with ExitStack() as stack:
        with _lock:
            stack.callback(_leave)
            _holders += 1
            if _holders == 1:
                _fix(_undo)
        if convolutions:
            _fix_precision(stack, backends.cudnn.conv)  # type: ignore
        for kind in {"cpu", *(device.type for device in devices)}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _leave() -> None:
    global _holders
    with _lock:
        _holders -= 1
        if not _holders:
            _undo.close()


def _fix(undo: ExitStack) -> None:
    matmul: Any = backends.cuda.matmul
    one_dnn: Any = backends.mkldnn
    for products in (matmul, one_dnn.matmul, one_dnn.conv):
        _fix_precision(undo, products)
    # torch keeps this older setting apart, and raises if the two disagree. It can be read only after those above.
    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")

    for name in SHORT_SUMS:
        if getattr(matmul, name):
            undo.callback(setattr, matmul, name, True)
            setattr(matmul, name, False)
    undo.callback(
        backends.cuda.allow_fp16_bf16_reduction_math_sdp, backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    )
    backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
    undo.enter_context(sdpa_kernel(KERNELS))


def _fix_precision(undo: ExitStack, products: Any) -> None:
    undo.callback(_restore_precision, products, products.fp32_precision)
    products.fp32_precision = "ieee"


def _restore_precision(products: Any, precision: str) -> None:
    """One that equals `torch.backends.fp32_precision` goes on following that."""
    products.fp32_precision = "none"
    if products.fp32_precision != precision:
        products.fp32_precision = precision
