"""Threads that run one model at the same time, each on a part of its own.

On a CPU, a part for each core beats all cores on one batch: nothing waits at the end of each small operation,
or while a shard is compressed. On a GPU, writing is the slow half, and the threads share that out.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from threading import Event

import psutil
import torch

from .adapters import Subject
from .families import FAMILIES

MAX_WORKERS = 8
"""Past this, the threads mostly wait for the interpreter's lock."""


class Cancelled(Exception):
    """Ends a worker, after another has failed or the user has interrupted."""


def count_workers(subject: Subject, n_parts: int, longest: int = 1) -> int:
    """A divisor of torch's number of threads. An unknown model or a user's hook may keep state, so gets one."""
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in subject.model.modules())
    if (
        hooked
        or subject.is_toy
        or subject.family not in FAMILIES
        or subject.device.type not in ("cpu", "cuda")
    ):
        return 1
    most = min(MAX_WORKERS, n_parts)
    if subject.device.type == "cpu":  # where running out of memory kills the process, and raises nothing
        cache_and_block, mask = 4 * longest * subject.width * (2 * len(subject.blocks) + 32), 6 * longest**2
        most = min(most, psutil.virtual_memory().total // 4 // (cache_and_block + mask))
    return max(count for count in range(1, max(most, 1) + 1) if torch.get_num_threads() % count == 0)


def share_out(work: Callable[[int], None], parts: Sequence[int], workers: int, cancel: Event) -> None:
    """Call `work` on each part, with torch's threads divided among the workers. A failure sets `cancel`."""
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
