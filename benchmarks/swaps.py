"""The swap's influence sweep, against a plain hook that runs one variant at a time.

python benchmarks/swaps.py [REPEATS]
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import SMALL, compare
from transformers import AutoModelForCausalLM, AutoTokenizer

from midstream.extract import extract
from midstream.intervene import run_edits
from midstream.schemas import Edit

PROMPT, TARGET, OPERATORS = "4 + 8 / 4 = ", "3", [1, 4]
model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(SMALL)
ids, token = tokenizer(PROMPT, return_tensors="pt")["input_ids"], tokenizer.encode(TARGET)[0]
dimensions = range(model.config.hidden_size)


def exchange(dimension: int, _: object, args: tuple[torch.Tensor, ...]) -> None:
    args[0][0, OPERATORS, dimension] = args[0][0, OPERATORS[::-1], dimension]


@torch.no_grad()
def hooked() -> np.ndarray:
    def logit() -> float:
        return model(ids, use_cache=False, logits_to_keep=1).logits[0, -1, token].item()

    found = []
    for dimension in dimensions:
        with model.model.layers[0].register_forward_pre_hook(partial(exchange, dimension)):
            found.append(logit())
    return np.array(found) - logit()


def ours() -> np.ndarray:
    edits = [
        Edit(site="resid_pre", layer=0, at=OPERATORS, operation="swap", dimensions=[each])
        for each in dimensions
    ]
    found = run_edits(run, [(0, [edit]) for edit in edits], read=[token], model=model)
    return (found.values - found.baseline)[:, 0]


with tempfile.TemporaryDirectory() as folder:
    run = extract(model, tokenizer=tokenizer, prompts=[PROMPT], out=Path(folder, "store.zarr")).run()
    compare("influence sweep", ours, hooked, int([*sys.argv, 3][1]), within=1e-3)
