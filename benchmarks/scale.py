"""Ten times the prompts, long prompts, a site larger than memory, hundreds of results, and a large `evidence`."""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import torch
from extraction import launch, unshared_text
from timing import SMALL, ratios, spread
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from midstream.analyze import probe
from midstream.extract import extract
from midstream.studies import evidence, report
from midstream.tasks.arithmetic import Arithmetic

NOUNS = """farmer pilot doctor teacher author senator dancer guard lawyer painter singer driver officer manager
student artist worker player soldier writer actor banker athlete engineer customer"""
PROBE = """
import sys, time, timeit
from timing import peak_bytes
from midstream.analyze import probe
from midstream.analyze.probes import fitting
from midstream.store import open_store
def timed(*given, add=fitting._add_baselines):
    global baselines
    baselines = timeit.timeit(lambda: add(*given), number=1)
fitting._add_baselines = timed
start = time.perf_counter()
run = open_store(sys.argv[1]).run()
found = probe(run, target="token_id", at="all", sites="resid_pre", layers=0, group="example_id")
took = time.perf_counter() - start
print(f"R² {found.table['score'][0]:.4f} in {took:.0f} s, {baselines / took:.0%} of it in baselines", end="; ")
print(f"peak {peak_bytes() / 1e9:.2f} GB")
"""


def extraction(args: argparse.Namespace, tokenizer: Any) -> None:
    usual = [f"{expression} = " for expression in Arithmetic().table["expression"]]
    cases = {
        "usual": usual,
        "ten times the prompts": [f"{digit}: {prompt}" for digit in range(10) for prompt in usual],
        "prompts of 2,000 tokens": unshared_text(tokenizer, 32, 2000),
    }
    job = {
        "tool": "midstream",
        "model": SMALL,
        "dtype": "float32",
        "device": "cpu",
        "shots": None,
        "sizes": [0],
    }
    job["options"] = {"predict": False, "layers": args.layers}
    rounds = [
        {name: launch(job | {"prompts": prompts}) for name, prompts in cases.items()}
        for _ in range(args.repeats)
    ]
    times, peaks = {}, {}
    for name, prompts in cases.items():
        sequences = sorted(tokenizer(prompts)["input_ids"])
        shared = sum(len(os.path.commonprefix(pair)) for pair in itertools.pairwise(sequences))
        rows = sum(map(len, sequences)) - shared
        times[name] = [each[name].seconds[0] / rows * 1e3 for each in rounds]
        peaks[name] = [each[name].peak_bytes / 1e9 for each in rounds]
        print(
            f"{name}, {rows:,} rows: {spread(times[name], ' ms a row', 2)}, {ratios(times[name], times['usual'])}; "
            f"{spread(peaks[name], ' GB', 2)}, {ratios(peaks[name], peaks['usual'])}"
        )


def thin_model(tokenizer: Any, width: int) -> LlamaForCausalLM:
    """One random layer with next to no arithmetic, for when only the size of its output matters."""
    inner = {"intermediate_size": 8, "num_attention_heads": 1, "head_dim": 8, "tie_word_embeddings": True}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), hidden_size=width, num_hidden_layers=1, **inner)
    )


def site(_: argparse.Namespace, tokenizer: Any) -> None:
    """Each token's id is planted in one dimension of its embedding, so R² should be 1."""
    model, prompts = thin_model(tokenizer, 2048), unshared_text(tokenizer, 8000, 64)
    with tempfile.TemporaryDirectory() as folder:
        model.model.embed_tokens.weight.data[:, 0] = torch.arange(len(tokenizer)) / len(tokenizer)
        run = extract(model, tokenizer=tokenizer, prompts=prompts, out=Path(folder, "s"), predict=False).run()
        print(f"a site of {4 * run.manifest.layout.n_rows * run.width / 1e9:.1f} GB: ", end="", flush=True)
        subprocess.run(
            [sys.executable, "-c", PROBE, Path(folder, "s")], cwd=Path(__file__).parent, check=True
        )


def results(_: argparse.Namespace, tokenizer: Any) -> None:
    """Three hundred probes of a run of a million tokens, and their report."""
    prompts = unshared_text(tokenizer, 4000, 250)
    table = {"prompt": prompts, "length": list(map(len, prompts))}
    with tempfile.TemporaryDirectory() as folder:
        options = {"prompts": table, "at": "last", "predict": False, "out": Path(folder, "s")}
        run, times = extract(thin_model(tokenizer, 8), tokenizer=tokenizer, **options).run(), []
        for seed in range(300):
            ask = partial(probe, run, target="length", where="example_id < 40", seed=seed, group="example_id")
            times.append(timeit.timeit(ask, number=1))
        print(
            f"the first 20 results: {spread(times[:20], ' s', 2)}; the last: {ratios(times[-20:], times[:20])}"
        )
        print(
            f"the report: {timeit.timeit(partial(report, run.store, out=Path(folder, 'r.html')), number=1):.1f} s"
        )


def agreement(count: int) -> dict[str, list[Any]]:
    """Prompts such as "The farmer who helped the old pilots", where the first noun decides the verb."""
    nouns = NOUNS.split()
    parts = (
        nouns,
        ["", "s"],
        ["near", "behind", "beside", "next to", "in front of", "who helped", "who called", "who thanked"],
        ["old", "young", "tall", "angry", "famous"],
        nouns,
        ["", "s"],
    )
    chosen = random.Random(0).sample(list(itertools.product(*parts)), count)
    return {
        "prompt": ["The {}{} {} the {} {}{}".format(*each) for each in chosen],
        "answer": ["are" if each[1] else "is" for each in chosen],
        "plural": [bool(each[1]) for each in chosen],
        "noun": [each[0] for each in chosen],
    }


def examples(args: argparse.Namespace, _: Any) -> None:
    """`evidence` edits as many examples of each run, so only its probes and its pairing have more to do."""
    with tempfile.TemporaryDirectory() as folder:
        make = partial(extract, "EleutherAI/pythia-70m", answer_column="answer")
        runs = [make(prompts=agreement(count), out=Path(folder, str(count))).run() for count in (500, 50_000)]
        asks = [partial(evidence, run, target="plural", group="noun") for run in runs]
        print("the verdicts:", *(ask().summary["conclusion"] for ask in asks))
        # With a seed of its own, a round finds no saved probes.
        seeds = range(1, args.repeats + 1)
        rounds = [[timeit.timeit(partial(ask, seed=seed), number=1) for ask in asks] for seed in seeds]
        few, many = zip(*rounds, strict=True)
        print(f"50,000 examples against 500: {ratios(many, few)} the time; {spread(many, ' s')}")


if __name__ == "__main__":
    work = {each.__name__: each for each in (extraction, site, results, examples)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=work)
    parser.add_argument("--layers", help="extract only these, such as 0-5; the model stops after the last")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    work[args.work](args, AutoTokenizer.from_pretrained(SMALL))
