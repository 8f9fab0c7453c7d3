"""An 8B Llama at a smaller scale, and what its checks and its extraction take on the stand-in device."""

from contextlib import ExitStack
from functools import wraps
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from midstream.extract import extract
from midstream.extract.model import row_check, self_checks
from midstream.extract.pipeline import execution, parts, writer_pool

from . import models, stand_in

WIDTHS = dict(hidden_size=4096, intermediate_size=14_336, vocab_size=128_256, head_dim=128)
COUNTS = dict(num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=8)
CHECKS = ("_identify", "_gives_stored_rows", "_check")
SCALED = [(module, "IN_FLOAT32", 1) for module in (self_checks, row_check)]
SCALED += [(self_checks, "MOST_UNSHARED", 1), (writer_pool, "GPU_BUFFER_BYTES", 2)]
"""Our own counts of tokens and of bytes, with the power of the scale by which each shrinks."""


def llama(scale, dtype=torch.bfloat16, **changes):
    """Every width is divided by `scale`. So divide tokens by it too, and all bytes shrink by its square."""
    config = LlamaConfig(**{name: size // scale for name, size in WIDTHS.items()} | COUNTS | changes)
    config.max_position_embeddings = 2**17
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.to_empty(device="xg:0")
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to("xg:0")
    values = np.random.default_rng(0).standard_normal(2**24 + 1, np.float32) / 2 / config.hidden_size**0.5
    values = torch.from_numpy(values).to("xg:0", dtype)
    for number, weight in enumerate(model.requires_grad_(False).parameters()):
        for part in weight.view(-1).split(2**23 - 1):
            part.copy_(values[number * 997 :][: len(part)] + (weight.ndim == 1))
    return model.eval()


def prompts(length, count):
    digits = np.random.default_rng(0).integers(10, size=(count, length))
    return ["".join(map(str, each)) for each in digits]


def peaks(model, scale, **options):
    """The most bytes on the device during the checks and during the extraction. The second call checks stored rows."""
    found = {"checks": 0, "extraction": 0}

    def counted(kind, function):
        @wraps(function)
        def call(*args):
            with stand_in.peak() as peak:
                result = function(*args)
            found[kind] = max(found[kind], *peak)
            return result

        return call

    with ExitStack() as stack:
        for module, name, power in SCALED:
            stack.enter_context(patch.object(module, name, getattr(module, name) // scale**power))
        stack.enter_context(
            patch.object(parts.Computation, "run", counted("extraction", parts.Computation.run))
        )
        for name in CHECKS:
            stack.enter_context(patch.object(execution, name, counted("checks", getattr(execution, name))))
        for _ in range(2):
            extract(model, tokenizer=models.tokenizer(), predict=False, at="last", **options)
    return found
