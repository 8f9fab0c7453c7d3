"""What makes a model quick on a CPU: other kernels for its products, and a thread for each part.

A part for each core beats all cores on one batch, since nothing waits at the end of each small operation.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from threading import Event
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...system.memory import free_memory
from .adapters import Adapter
from .devices import has_bfloat16, ranks_here
from .precision import replaced
from .tree_masks import TreeMask

PRODUCTS = (nn.functional.linear, nn.functional.scaled_dot_product_attention, torch.addmm, torch.matmul)
HALVES = (torch.bfloat16, torch.float16)
MIN_ROWS = 16
"""With fewer, a product waits on memory and not on arithmetic."""
PACKED = "packed_weight"
WEIGHTS_AT_ONCE = 2**22
MAX_WORKERS = 8
"""Past this, the threads mostly wait for the interpreter's lock."""


def _rows(inputs: Tensor) -> int:
    return inputs.numel() // inputs.shape[-1]


class _WideProducts(TorchFunctionMode):
    """Matrix products of 16-bit floats, summed in float32 and then rounded, as torch defines them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in PRODUCTS or not args or args[0].dtype not in HALVES or "out" in kwargs:
            return func(*args, **kwargs)

        def wide(value: Any) -> Any:
            half = isinstance(value, Tensor) and not isinstance(value, TreeMask) and value.dtype in HALVES
            return value.float() if half else value

        if func is not nn.functional.linear:
            return func(*map(wide, args), **{name: wide(value) for name, value in kwargs.items()}).to(args[0])
        if kwargs or _rows(args[0]) < MIN_ROWS:
            return func(*args, **kwargs)
        # In blocks of output features, so that a float32 copy of a whole unembedding is never made.
        inputs, step = args[0].float(), max(WEIGHTS_AT_ONCE // args[0].shape[-1], 1)
        blocks = zip(*(each.split(step) for each in args[1:] if each is not None), strict=True)
        outputs = [func(inputs, *map(wide, block)).to(args[0]) for block in blocks]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)


def quick_halves(adapter: Adapter) -> AbstractContextManager[Any]:
    """On a CPU with no 16-bit arithmetic, torch's own products are several times slower than its float32 ones."""
    native = adapter.dtype == torch.float32 or (
        adapter.dtype == torch.bfloat16 and has_bfloat16(adapter.device)
    )
    return nullcontext() if native or adapter.device.type != "cpu" else _WideProducts()


def _weight(module: Any) -> Tensor:
    return module.weight if isinstance(module, nn.Linear) else module.weight.T  # GPT-2 keeps it transposed


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")  # type: ignore


class _Linear(torch.autograd.Function):
    """That kernel has no gradient of its own. The weights take none."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, module: Any) -> Tensor:
        ctx.weight = _weight(module)
        return _product(inputs, ctx.weight, module.bias)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor, None]:
        return _product(slopes[0].contiguous(), ctx.weight.T), None


def _linear(module: Any, least_rows: int, inputs: Tensor) -> Tensor:
    weight = vars(module)[PACKED] if PACKED in vars(module) else _weight(module)
    if not (inputs.dtype == weight.dtype == torch.float32 and _rows(inputs) >= least_rows):
        return type(module).forward(module, inputs)
    return _Linear.apply(inputs, module) if inputs.requires_grad else _product(inputs, weight, module.bias)  # type: ignore


@contextmanager
def quick_linears(adapter: Adapter) -> Iterator[None]:
    """With AVX-512, float32 linear layers go through oneDNN.

    torch's default, MKL, leaves those instructions unused on AMD processors, and runs at under half the speed.
    There it is slower even for one row.
    """
    from transformers.pytorch_utils import Conv1D

    one_dnn = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    least_rows = 1 if _is_amd() else MIN_ROWS
    with ExitStack() as stack:
        for module in adapter.model.modules() if one_dnn and not adapter.is_tiny else ():
            plain = type(module) in (nn.Linear, Conv1D) and "forward" not in module.__dict__
            if plain and all(weight.is_cpu for weight in module.parameters()):
                stack.enter_context(replaced(module, "forward", partial(_linear, module, least_rows)))
        yield


def _is_amd() -> bool:
    """An older torch does not name the processor."""
    return "AMD" in getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name", "")


@contextmanager
def packed_linears(adapter: Adapter) -> Iterator[None]:
    """For generating: a copy of those layers' weights in oneDNN's layout, which it would make again for each token."""
    modules = [
        module
        for module in (() if adapter.offloaded else adapter.model.modules())
        if getattr(module.forward, "func", None) is _linear and _weight(module).dtype == torch.float32
    ]
    fits = 3 * ranks_here() * sum(_weight(module).nbytes for module in modules) < free_memory()
    with ExitStack() as stack:
        for module in modules if fits else ():
            packed = torch.ops.mkldnn._reorder_linear_weight(_weight(module).contiguous(), MIN_ROWS)  # type: ignore
            stack.enter_context(replaced(module, PACKED, packed))
        yield


class Cancelled(Exception):
    """Ends a worker, after another has failed or the user has interrupted."""


def count_workers(adapter: Adapter, n_parts: int, longest: int = 1) -> int:
    """A divisor of torch's number of threads. A model that keeps state, is offloaded or has a user's hook gets one."""
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in adapter.model.modules())
    if (
        hooked
        or adapter.is_tiny
        or adapter.offloaded
        or not adapter.stateless
        or adapter.device.type != "cpu"
    ):
        return 1
    # Here running out of memory kills the process, and raises nothing.
    cache_and_block, mask = 4 * longest * adapter.width * (2 * len(adapter.blocks) + 32), 6 * longest**2
    most = min(MAX_WORKERS, n_parts, psutil.virtual_memory().total // 4 // (cache_and_block + mask))
    return max(count for count in range(1, max(most, 1) + 1) if torch.get_num_threads() % count == 0)


def share_out(work: Callable[[int], None], parts: Sequence[int], workers: int, cancel: Event) -> None:
    """Call `work` on each part, with torch's threads divided among the workers. A failure sets `cancel`."""
    if workers == 1:
        for part in parts:
            work(part)
        return
    threads = torch.get_num_threads()

    def start() -> None:
        torch.get_num_threads()  # a thread's first use of torch would undo the next line
        torch.set_num_threads(threads // workers)
        torch.set_grad_enabled(False)

    pool = ThreadPoolExecutor(workers, initializer=start)
    try:
        waiting = {pool.submit(work, part) for part in parts}
        while waiting:  # in short waits, since an interrupt may not end a long one
            done, waiting = wait(waiting, timeout=0.2, return_when=FIRST_EXCEPTION)
            for future in done:
                future.result()
    except BaseException:
        cancel.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
