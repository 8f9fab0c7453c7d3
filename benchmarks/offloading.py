"""`extract --offload` beside the same run in memory, and beside accelerate's offloading."""

import argparse
import re
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from timing import peak_bytes, ratios, spread
from transformers import AutoModelForCausalLM, AutoTokenizer

from midstream.extract import extract
from midstream.store import open_store


class Cost(NamedTuple):
    seconds: float
    own: int
    """The peak of the memory that the process holds itself."""
    mapped: int
    """The same with the pages of mapped files, which the system takes back when it needs them."""
    found: Any


def measured(work: Callable[..., Any], *args: Any, **options: Any) -> Cost:
    peak = 0

    def watch() -> None:
        nonlocal peak
        while True:
            peak = max(
                peak, 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])
            )
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    found = work(*args, **options)
    return Cost(time.perf_counter() - start, peak, peak_bytes(), found)


def apart(work: Callable[..., Any], *args: Any, **options: Any) -> Cost:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measured, work, *args, **options).result()


def ours(model: str, **options: Any) -> None:
    extract(model, dtype="float32", device="cpu", **options)


@torch.no_grad()
def with_accelerate(name: str, prompts: list[str], folder: str) -> tuple[float, np.ndarray]:
    """One batch, with no unembedding, keeping nothing: its seconds, and the first prompt's last input stream."""
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, device_map="auto", max_memory={"cpu": "2500MB"}, offload_folder=folder
    )
    inputs = AutoTokenizer.from_pretrained(name, padding_side="right")(
        prompts, padding=True, return_tensors="pt"
    )
    kept, start = [], time.perf_counter()
    with model.model.layers[-2].register_forward_hook(lambda _, args, out: kept.append(out[0].clone())):
        model.model(**inputs, use_cache=False)
    return time.perf_counter() - start, kept[0][: inputs["attention_mask"][0].sum()].numpy()


def error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def difference(folder: Path) -> str:
    one, other = (open_store(folder / name).run() for name in ("offloaded", "in memory"))
    if one.id != other.id:
        raise SystemExit("The two runs have different ids.")
    worst = max(
        error(*(run.activations(*site).values for run in (one, other))) for site in one.manifest.sites
    )
    unlike = one.examples["prediction"].ne_missing(other.examples["prediction"]).sum()
    return f"the same id; a site differs by {worst:.0e} at most, and {unlike} predictions differ"


def against_accelerate(args: argparse.Namespace, folder: Path) -> Cost:
    """It runs one batch of the prompts, sorted by length, and that batch's time is scaled by tokens."""
    run = open_store(folder / "offloaded").run()
    lengths = (
        run.tokens.group_by("example_id").len().join(run.examples, "example_id").sort("len", "example_id")
    )
    batch = lengths.slice((lengths.height - args.batch) // 2, args.batch)
    cost = apart(with_accelerate, args.model, batch["prompt"].to_list(), str(folder))
    seconds, stream = cost.found
    stored = run.activations("resid_post", run.layers[-2], where=f"example_id = {batch['example_id'][0]}")
    if not (gap := error(stream, stored.values)) < 1e-4:
        raise SystemExit(f"accelerate and midstream differ by {gap:.2g}")
    scale = lengths["len"].sum() / batch.select(pl.max("len") * pl.len()).item()
    return cost._replace(seconds=cost.seconds + seconds * (scale - 1))


def main(args: argparse.Namespace) -> None:
    costs, note = defaultdict(list), ""
    for _ in range(args.repeats):
        with tempfile.TemporaryDirectory() as folder:
            for name in ("offloaded", "in memory"):
                options = dict(sample=args.sample, predict=args.predict, offload=name == "offloaded")
                costs[name].append(apart(ours, args.model, out=Path(folder, name), **options))
            note = difference(Path(folder))
            if not args.predict:
                costs["accelerate"].append(against_accelerate(args, Path(folder)))
    print(
        f"{args.model}, {args.sample:,} prompts, {'predicting' if args.predict else '--no-predict'}: {note}"
    )
    for name, own in costs.items():
        seconds, offloaded = ([each.seconds for each in found] for found in (own, costs["offloaded"]))
        print(
            f"  {name}: {spread(seconds, ' s')}, {ratios(seconds, offloaded)}; "
            f"{max(each.own for each in own) / 1e9:.2f} GB, "
            f"or {max(each.mapped for each in own) / 1e9:.2f} with mapped files",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B", help="of the Llama family")
    parser.add_argument("--sample", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=250, help="accelerate's")
    parser.add_argument("--predict", action="store_true", help="with predictions, and without accelerate")
    parser.add_argument("--repeats", type=int, default=1)
    main(parser.parse_args())
