"""Two stand-in accelerators, `xg:0` and `xg:1`: real tensors of torch's PrivateUse1 device, over the CPU's memory.

As CUDA does, they
- refuse to mix devices (but for a CPU's scalars and indices), and refuse `.numpy()`;
- round float32 products to TF32 when torch's settings allow it;
- choose among four attention kernels by an H100's rules, of which only `math` holds every score;
- copy in the background only with pinned memory, and deliver to the host once its event is waited for.

`state` counts memory, waits and kernels, and with a `limit` memory runs out. There are no streams and no CUDA
kernels, so nothing here says how fast a card is. It uses private parts of torch, and cannot be uninstalled:
give it a process of its own, with `@apart`.
"""

import ctypes
import gc
import runpy
import threading
import traceback
import weakref
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from importlib import import_module

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME, DL_CPU, DL_EXT = "xg", 1, 12
VIEWS = {
    "view",
    "as_strided",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_",
    "is_set_to",
}
INDEXING = {"index", "index_put_", "_index_put_impl_", "index_put"}
WAITING = {
    "_local_scalar_dense",
    "nonzero",
    "equal",
    "masked_select",
    "_unique2",
    "unique_consecutive",
    "bincount",
}
PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
"""The places of each one's factors."""
aten, CPU_KEY = torch.ops.aten, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_pointer = ctypes.pythonapi.PyCapsule_GetPointer
_pointer.restype, _pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]


@dataclass
class State:
    used: dict = field(default_factory=lambda: defaultdict(int))
    """Bytes, by the device's index."""
    peak: dict = field(default_factory=lambda: defaultdict(int))
    limit: float | None = None
    """The bytes that each device has."""
    waits: Counter | None = None
    """Set it to count where the host waits, by file and line."""
    bytes_to_host: int = 0
    attention: Counter = field(default_factory=Counter)
    """The calls of each kernel."""
    faulty: object = None
    """Given an attention kernel's name, its mask and its output, the output to go on with."""
    reseeded: int = 0
    copies: list = field(default_factory=list)
    """Those to the host that no event follows yet."""


state, _counting, _pinned = State(), threading.RLock(), weakref.WeakSet()


def _relabel(tensor, kind, index):
    """The same memory on another device: DLPack's header has the device after the pointer."""
    capsule = torch._C._to_dlpack(tensor)
    (ctypes.c_int32 * 2).from_address(_pointer(capsule, b"dltensor") + 8)[:] = kind, index
    return torch._C._from_dlpack(capsule)


def _host(value):
    if isinstance(value, torch.Tensor) and value.device.type == NAME:
        return _relabel(value, DL_CPU, 0)
    return torch.device("cpu") if isinstance(value, torch.device) and value.type == NAME else value


def _count(index, size):
    with _counting:
        state.used[index] += size
        state.peak[index] = max(state.peak[index], state.used[index])


def _placed(tensor, index):
    size = tensor.untyped_storage().nbytes()
    if state.limit and state.used[index] + size > state.limit:
        raise torch.OutOfMemoryError(f"{NAME} out of memory. Tried to allocate {size} bytes.")
    placed = _relabel(tensor, DL_EXT, index)
    _count(index, size)
    weakref.finalize(placed.untyped_storage(), _count, index, -size)
    return placed


def _wait(why):
    if state.waits is not None:
        frames = (
            frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name != "__torch_function__"
        )
        frame = next(
            f for f in frames if "/torch/" not in (name := f.f_code.co_filename) and name != __file__
        )
        state.waits[f"{why} {'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"] += 1


def _tf32(values):
    """Ten bits of the fraction are kept."""
    return ((values.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _require_one_device(name, args, kwargs):
    checked = (args[0], args[2:], kwargs) if name in INDEXING else (args, kwargs)
    tensors = [each for each in tree_leaves(checked) if isinstance(each, torch.Tensor)]
    devices = {each.device for each in tensors if each.ndim or not each.is_cpu}
    for index in (each for each in args[1] if each is not None) if name in INDEXING else ():
        if not index.is_cpu and index.device != args[0].device:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        if index.is_cpu or index.dtype == torch.bool:
            _wait("index")
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {devices}")
    return kwargs.get("device") or devices.pop()


def _run(op, name, /, *args, **kwargs):
    """Any operation, by the CPU's kernel."""
    if name in VIEWS:
        return op.redispatch(CPU_KEY, *args, **kwargs)
    index = _require_one_device(name, args, kwargs).index or 0
    if name in WAITING:
        _wait(name)
    if name == "histc":  # CUDA counts integers, and the CPU does not
        return _placed(op(_host(args[0]).float(), *args[1:], **kwargs).to(args[0].dtype), index)
    if name == "resize_":
        args[0].data = _placed(_host(args[0]).clone().resize_(*args[1:], **kwargs), index)
        return args[0]
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    hosts = {id(each): _host(each) for each in tensors}
    if (out := kwargs.get("out")) is not None and not out.numel():
        hosts[id(out)] = torch.empty(0, dtype=out.dtype)
    given = {id(hosts[id(each)]): each for each in tensors}
    args, kwargs = tree_map(
        lambda each: hosts[id(each)] if id(each) in hosts else _host(each), (args, kwargs)
    )
    if name in PRODUCTS and args[1].dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32:
        args = [_tf32(each) if place in PRODUCTS[name] else each for place, each in enumerate(args)]

    def back(value):
        if not isinstance(value, torch.Tensor):
            return value
        if (own := given.get(id(value))) is None:
            return _placed(value, index)
        if own.shape != value.shape:
            own.data = _placed(value, index)
        return own

    op = op.overloadpacket if op.__name__.endswith(".Tensor") else op  # such a tensor may arrive as a number
    return tree_map(back, op(*args, **kwargs))


def _pin(tensor):
    if not tensor.is_cpu:
        raise RuntimeError("only dense CPU tensors can be pinned")
    pinned = tensor.clone()
    _pinned.add(pinned.untyped_storage())
    return pinned


def _copy(source, target, non_blocking=False):
    non_blocking = non_blocking and any(each.untyped_storage() in _pinned for each in (source, target))
    if source.is_cpu != target.is_cpu and source.numel() and not non_blocking:
        _wait("to host" if target.is_cpu else "to device")
    state.bytes_to_host += source.nbytes * target.is_cpu
    if target.is_cpu and non_blocking:
        state.copies.append((_host(source).clone(), target))
    else:
        _host(target).copy_(_host(source))
    return target


class _Event:
    def __init__(self, blocking):
        self.lock = threading.Lock()

    def record(self, stream):
        self.copies, state.copies = state.copies, []

    def synchronize(self):
        with self.lock:
            while self.copies:
                source, target = self.copies.pop()
                target.copy_(source)


def _attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    cuda, half = torch.backends.cuda, query.dtype != torch.float32
    can = {
        "cudnn": cuda.cudnn_sdp_enabled() and half,
        "flash": cuda.flash_sdp_enabled() and half and attn_mask is None,
        "efficient": cuda.mem_efficient_sdp_enabled() and query.shape[1] == key.shape[1],
        "math": cuda.math_sdp_enabled(),
    }
    kernel, mask = next(name for name in can if can[name]), attn_mask
    state.attention[kernel] += 1
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
    if kernel == "math":
        found = aten._scaled_dot_product_attention_math(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    else:
        found = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, dropout_p, is_causal, attn_mask=mask, scale=scale
        )
    return state.faulty(kernel, mask, found[0]) if state.faulty else found[0]


class _Generator(torch.Generator):
    """torch's Python backend cannot make generators, so one for the device is the CPU's."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")

    def __init__(self, device="cpu"):
        pass


class _Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    Event = _Event

    def device_count(self):
        return 2

    def current_stream(self, device):
        return None

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, new, device=None):
        torch.set_rng_state(new)

    def manual_seed_all(self, seed):
        state.reseeded += 1

    def mem_get_info(self, device):
        total = state.limit or 2**32
        return total - self.memory_allocated(device), total

    def memory_allocated(self, device):
        return state.used[device.index or 0]

    memory_reserved = memory_allocated


def _halves(model, device_map, *_):
    """For `auto`: the later half of the layers, and what follows them, on the second device."""
    if not isinstance(device_map, str):
        return device_map
    places, device, middle = {}, f"{NAME}:0", model.config.num_hidden_layers // 2
    for key, module in model.named_modules():
        inside = any(key.startswith(each + ".") for each in places)
        if not inside and (key.rpartition(".")[2].isdigit() or not list(module.children())):
            device = f"{NAME}:1" if key.endswith(f".{middle}") else device
            tied = model.config.tie_word_embeddings and module is model.get_output_embeddings()
            places[key] = f"{NAME}:0" if tied else device
    return places


def install():
    """From now on, `xg:0` is midstream's default device, and `--device-map auto` uses both."""
    import accelerate
    import transformers.modeling_utils

    from midstream.extract.model import devices

    global _library
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    _library = torch.library.Library("aten", "IMPL")
    for full in torch._C._dispatch_get_all_op_names():
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, full)
        if full.startswith("aten::") and has("CPU") and not has("CompositeImplicitAutograd"):
            name, _, overload = full[6:].partition(".")
            op = getattr(getattr(aten, name), overload or "default")
            _library.impl(full[6:], partial(_run, op, name), "PrivateUse1")
    _library.impl("_copy_from", _copy, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("scaled_dot_product_attention", _attention, key)
    torch.accelerator.empty_cache = lambda: None  # accelerate calls it, and this device has no allocator
    torch.Tensor.pin_memory = _pin
    torch.Generator = _Generator
    torch.autograd.set_multithreading_enabled(False)
    transformers.modeling_utils._get_device_map = _halves
    accelerate.infer_auto_device_map = lambda model, *_: _halves(model, "auto")
    devices.best_device = lambda: f"{NAME}:0"
    devices.COPY_IN_BACKGROUND.add(NAME)


@contextmanager
def peak():
    """Afterwards, the list that it gives holds the most bytes that the first device held meanwhile."""
    gc.collect()
    found, earlier, state.peak[0] = [], state.peak[0], state.used[0]
    try:
        yield found
    finally:
        found.append(state.peak[0])
        state.peak[0] = max(earlier, state.peak[0])


def install_then(module, function, *args):
    """To begin a worker's process with."""
    install()
    getattr(import_module(module), function)(*args)


def _call(path, name, arguments):
    install()
    runpy.run_path(path)[name].__wrapped__(**arguments)


def apart(test):
    """Run a test in a process of its own, which has the devices. Its arguments are pickled."""
    from .commands import FORKS

    @wraps(test)
    def outside(**arguments):
        with ProcessPoolExecutor(1, FORKS) as pool:
            pool.submit(_call, test.__code__.co_filename, test.__name__, arguments).result()

    return outside
