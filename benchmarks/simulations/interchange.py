"""A mechanism forced on a model by interchange training (Geiger et al. 2022).

Each variable has a hidden subspace of the last token's stream after the first layer. In training, each subspace, and
what is left over, is taken from another prompt half of the time, and the model must answer as the mechanism then would.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import GPT2LMHeadModel

from .mechanisms import END, LAST, TOKENS, Sums, config

WIDTH, RANK, BATCH, STEPS, RATE = 48, 8, 128, 1000, 0.01


def hidden_axes(seed: int) -> Tensor:
    """(width, width). Each variable that is held has the next `RANK` columns."""
    return torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(seed))).Q


def train(sums: Sums, steps: int = STEPS) -> GPT2LMHeadModel:
    torch.manual_seed(sums.seed)
    rng, holds, axes = np.random.default_rng(sums.seed), sums.mechanism.holds, hidden_axes(sums.seed)
    model = GPT2LMHeadModel(config(WIDTH, 4 * WIDTH, "gelu"))
    readers = nn.ModuleList(
        nn.Linear(RANK, len(TOKENS)) for _ in holds
    )  # they make it hold what it never reads
    optimizer = torch.optim.AdamW([*model.parameters(), *readers.parameters()], betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, RATE, STEPS, pct_start=0.1, cycle_momentum=False
    )
    tokens, variables = sums.tokens(), sums.variables(sums.a, sums.b, sums.c)
    sources = np.zeros((len(holds) + 1, BATCH), int)
    parts: list[Tensor] = []

    def interchange(_: nn.Module, args: Any, stream: Tensor) -> Tensor:
        parts[:] = (stream[:, LAST] @ axes).split([RANK] * len(holds) + [WIDTH - RANK * len(holds)], dim=1)
        mixed = torch.cat([part[source] for part, source in zip(parts, sources, strict=True)], dim=1) @ axes.T
        return torch.cat([stream[:, :LAST], mixed[:, None], stream[:, LAST + 1 :]], dim=1)

    with model.transformer.h[0].register_forward_hook(interchange):
        for _ in range(steps):
            lines = rng.integers(len(tokens), size=BATCH)
            sources[:] = np.where(
                rng.random(sources.shape) < 0.5, rng.integers(BATCH, size=sources.shape), range(BATCH)
            )
            read = [variables[name][lines[sources[holds.index(name)]]] for name in sums.mechanism.reads]
            inputs = np.column_stack([tokens[lines], rng.integers(END, size=BATCH)])
            logits = model(torch.from_numpy(inputs), logits_to_keep=2, use_cache=False).logits
            loss = cross_entropy(logits[:, 0], torch.from_numpy(sums.says(read, sums.c[lines])))
            loss += cross_entropy(logits[:, 1], torch.full((BATCH,), END))
            for name, reader, part in zip(holds, readers, parts, strict=False):
                loss += cross_entropy(reader(part), torch.from_numpy(variables[name][lines]))
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    return model.eval().requires_grad_(False)
