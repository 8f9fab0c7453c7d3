"""What torch and transformers are kept from doing while midstream loads or runs a model."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    """Quantisers and recurrent layers fetch compiled code from the Hub and run it, whatever `use_kernels` says."""
    before = os.environ.get("USE_HUB_KERNELS")
    os.environ["USE_HUB_KERNELS"] = "NO"
    try:
        yield
    finally:
        os.environ.pop("USE_HUB_KERNELS", None)
        os.environ.update({} if before is None else {"USE_HUB_KERNELS": before})


def uncompiled_calls() -> AbstractContextManager[Any]:
    """Compiled code does not notice new hooks."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
