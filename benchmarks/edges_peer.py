"""TransformerLens's edge attribution patching, in its own environment. `edges.py` starts it.

It reads the pairs as JSON, and its last line is JSON with the seconds taken and each edge's score.
"""

import json
import sys
import time
from collections import defaultdict
from typing import Any

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

job = json.load(sys.stdin)
model = TransformerBridge.boot_transformers(job["model"], device="cpu", dtype=torch.float32).eval()
model.requires_grad_(False).embed.requires_grad_(True)  # so that it spends nothing on the weights' gradients
clean, corrupted = torch.tensor(job["clean"]), torch.tensor(job["corrupted"])
answers = (each for each in job["answers"] for _ in range(2))


def difference(logits: torch.Tensor) -> torch.Tensor:
    """It is called on both prompts of each pair, in order."""
    right, wrong = logits[0, -1, next(answers)]
    return right - wrong


def name_of(node: Any) -> str:
    if node.kind in ("embed", "logits"):
        return node.kind
    if node.head is None:
        return f"mlp{node.layer}"
    return f"{node.layer}.{node.head}" + f":{node.kind[0]}" * node.kind.endswith("_input")


model(clean[:1])
start = time.perf_counter()
# It takes the gradient on its second prompt. Ours is on the clean one, so the two change places, and the sign turns.
found = attribution_patch(model, corrupted, clean, difference, EdgeAttributionConfig(granularity="edge"))
seconds, scores = time.perf_counter() - start, defaultdict(float)
for (source, destination), score in found.edge_scores.items():
    scores[f"{name_of(source)} {name_of(destination)}"] -= score
print(json.dumps({"seconds": seconds, "scores": scores}))
