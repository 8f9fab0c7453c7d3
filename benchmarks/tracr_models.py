"""The verdicts of `evidence` on programs that Tracr compiles, where what the output needs is known.

It prints the table of docs/calibration.md, and fails if `used` is false in over 5% of cases, or missed in over 10%.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from known_models import rates
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from midstream.extract import LoadedModel, extract, load_model
from midstream.studies import evidence
from midstream.system.terminal import hushed

HERE = Path(__file__).parent
VARIABLES = ("needed", "unread")


def as_gpt2(program: dict[str, Any], weights: Any) -> LoadedModel:
    """The same weights, padded with zeros. One more dimension ends the text after its answer."""
    labels, heads = program["labels"], program["heads"]
    outputs = {
        each.partition(":")[2]: place for place, each in enumerate(labels) if each.startswith("output")
    }
    tokens = sorted(program["tokens"], key=program["tokens"].get)
    tokens += [each for each in (*outputs, "<end>") if each not in tokens]
    keys, inner = (
        weights[f"transformer/layer_0/{name}/w"].shape[1] for name in ("attn/query", "mlp/linear_1")
    )
    size = max(keys // heads, len(labels) // heads + 1)
    shape = {
        "n_embd": heads * size,
        "n_head": heads,
        "n_inner": inner,
        "n_layer": program["layers"],
        "n_positions": 64,
    }
    ends = {"bos_token_id": None, "eos_token_id": len(tokens) - 1, "tie_word_embeddings": False}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(tokens), activation_function="relu", **shape, **ends))
    for each in model.eval().requires_grad_(False).parameters():
        each.zero_()

    def put(into: torch.Tensor, name: str, scale: float = 1) -> None:
        """A head's axis is split off first, so that each head is padded."""
        values = torch.from_numpy(weights[name]) * scale
        if into.ndim > values.ndim:
            values = values.unflatten(0 if name.endswith("linear/w") else -1, (heads, -1))
        into[tuple(map(slice, values.shape))] = values

    put(model.transformer.wte.weight, "token_embed/embeddings")
    put(model.transformer.wpe.weight, "pos_embed/embeddings")
    for layer, block in enumerate(model.transformer.h):
        block.ln_1, block.ln_2, own = torch.nn.Identity(), torch.nn.Identity(), f"transformer/layer_{layer}"
        for place, name in enumerate(("query", "key", "value")):
            scale = (size * heads / keys) ** 0.5 if name == "query" else 1
            put(block.attn.c_attn.weight.view(-1, 3, heads, size)[:, place], f"{own}/attn/{name}/w", scale)
        put(block.attn.c_proj.weight.view(heads, size, -1), f"{own}/attn/linear/w")
        put(block.mlp.c_fc.weight, f"{own}/mlp/linear_1/w")
        put(block.mlp.c_proj.weight, f"{own}/mlp/linear_2/w")
    model.transformer.ln_f.weight.fill_(1)
    for answer, dimension in outputs.items():
        model.lm_head.weight[tokens.index(answer), dimension] = 1
    model.transformer.wpe.weight[len(program["rows"][0]["tokens"]) + 1 :, -1] = 1
    model.lm_head.weight[-1, -1] = 100
    raw = Tokenizer(WordLevel({token: place for place, token in enumerate(tokens)}, unk_token="<end>"))
    raw.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return load_model(model, tokenizer=PreTrainedTokenizerFast(tokenizer_object=raw))


def conclude(path: Path, seeds: list[int]) -> list[dict[str, Any]]:
    program, rows = json.loads(path.read_text()), []
    model = as_gpt2(program, np.load(path.with_suffix(".npz")))
    prompts = [" ".join(map(str, ["BOS", *each.pop("tokens")])) for each in program["rows"]]
    frame = (
        pl.DataFrame(program["rows"])
        .with_columns(prompt=pl.Series(prompts))
        .drop(pl.selectors.by_dtype(pl.Null))
    )
    with hushed():
        run = extract(model, prompts=frame, answer_column="answer", out=path.with_suffix(".zarr")).run()
        if not run.examples["correct"].all():
            raise RuntimeError(f"As GPT-2, {program['name']} does not give the program's output.")
        held = [place for place, each in enumerate(program["labels"]) if each.startswith("unread")]
        decoded = run.activations("resid_post", run.layers[-1], at="last").values[:, held].argmax(1)
        if [program["labels"][held[each]].partition(":")[2] for each in decoded] != list(
            map(str, frame["unread"])
        ):
            raise RuntimeError(f"{program['name']} does not compute the variable that it never reads.")
        for name, seed in product(VARIABLES, seeds):
            asked = {"against": "wrong"} if "wrong" in frame.columns else {"given": f"{name}_rest"}
            result = evidence(run, target=name, group=f"{name}_group", seed=seed, model=model, **asked)
            rows.append(
                {
                    "name": program["name"],
                    "uses": name == "needed",
                    "conclusion": result.summary["conclusion"],
                }
            )
            print(rows[-1], result.sentence(), file=sys.stderr, flush=True)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--programs", type=int, nargs="+", help="only these, counted from 0")
    parser.add_argument("--python", default=HERE.parent / ".venv-tracr/bin/python", help="one that has Tracr")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([args.python, HERE / "simulations/rasp_programs.py", folder], check=True)
        paths = sorted(Path(folder).glob("*.json"))
        chosen = [paths[each] for each in args.programs or range(len(paths))]
        table = pl.DataFrame([row for path in chosen for row in conclude(path, args.seeds)])
    print("| the program | the variable that it needs | the one that it never reads |\n|---|---|---|")
    for (name,), part in table.partition_by("name", as_dict=True).items():
        counts = (Counter(part.filter(uses=uses)["conclusion"]).most_common() for uses in (True, False))
        print(
            f"| {name} | "
            + " | ".join(", ".join(f"{word} {count}" for word, count in each) for each in counts)
            + " |"
        )
    sys.exit(not rates(table))
