"""TransformerLens's exact sweep over all heads, in its own environment. `patching.py` starts it.

It reads the pairs as JSON, and its last line is JSON with the seconds taken and each head's effect.
"""

import json
import sys
import time

import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge

torch.set_grad_enabled(False)
job = json.load(sys.stdin)
model = TransformerBridge.boot_transformers(job["model"], device="cpu", dtype=torch.float32)
clean, corrupted, answers = (torch.tensor(job[name]) for name in ("clean", "corrupted", "answers"))


def difference(logits: torch.Tensor) -> torch.Tensor:
    right, wrong = logits[:, -1].gather(1, answers).mean(0)
    return right - wrong


model(clean)
start = time.perf_counter()
logits, cache = model.run_with_cache(clean, names_filter=lambda name: name.endswith("hook_z"))
high, low = difference(logits), difference(model(corrupted))
found = patching.get_act_patch_attn_head_out_all_pos(model, corrupted, cache, difference)
seconds = time.perf_counter() - start
print(json.dumps({"seconds": seconds, "effects": ((found - low) / (high - low)).ravel().tolist()}))
