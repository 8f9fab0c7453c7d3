"""Patching each of GPT-2's 144 heads on the ioi task, beside TransformerLens. docs/speed.md has the method."""

import argparse
import json
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from timing import ratios, spread

from midstream.extract import extract, load_model
from midstream.intervene import patch
from midstream.store import Run
from midstream.system.terminal import hushed

HERE, MODEL = Path(__file__).parent, "openai-community/gpt2"
WAYS = {
    "exact": {},
    "gradient": {"method": "gradient", "top": 0},
    "gradient, with the 10 largest patched": {"method": "gradient"},
}


def describe(run: Run, pairs: pl.DataFrame) -> dict[str, Any]:
    """The same pairs, as tokens."""
    tokens = dict(run.tokens.group_by("example_id").agg("token_id").iter_rows())
    names = {each: (io, s) for each, io, s in run.examples.select("example_id", "io", "s").rows()}
    return {
        "model": MODEL,
        "clean": [tokens[each] for each in pairs["source_id"]],
        "corrupted": [tokens[each] for each in pairs["example_id"]],
        "answers": [run.tokenizer.encode(" {} {}".format(*names[each])).ids for each in pairs["source_id"]],
    }


def main(args: argparse.Namespace, out: Path) -> None:
    model, seconds, effects = load_model(MODEL), defaultdict(list), {}
    run = extract(model, task="ioi", sites="resid_post", layers=11, out=out).run()
    options = {
        "pairs": "partner",
        "against": "s",
        "sites": "z",
        "layers": "0-11",
        "at": "all",
        "model": model,
    }
    job = describe(run, patch(run, sample=args.pairs, heads="11.0", **options)["patch_pairs"])
    for _ in range(args.repeats):
        for name, way in WAYS.items():
            start = time.perf_counter()
            effects[name] = patch(run, sample=args.pairs, recompute=True, **options, **way).table["effect"]
            seconds[name].append(time.perf_counter() - start)
        command = [args.peers, str(HERE / "patching_peer.py")]
        if (
            ended := subprocess.run(command, input=json.dumps(job), text=True, capture_output=True)
        ).returncode:
            raise SystemExit(f"TransformerLens failed:\n{ended.stderr}")
        theirs = json.loads(ended.stdout.splitlines()[-1])
        seconds["theirs"].append(theirs["seconds"])
        gaps = {name: np.abs(own.to_numpy() - theirs["effects"]).max() for name, own in effects.items()}
        if not gaps["exact"] <= 1e-3:
            raise SystemExit(f"The exact effects differ by {gaps['exact']:.2g}")
    print(f"TransformerLens, {args.pairs} pairs: {spread(seconds['theirs'], ' s')}")
    for name, own in effects.items():
        print(
            f"{name}: {ratios(seconds['theirs'], seconds[name])}; {spread(seconds[name], ' s')}; differs by "
            f"{gaps[name]:.1g}, with a correlation of {np.corrcoef(own, theirs['effects'])[0, 1]:.3f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", default=str(HERE.parent / ".venv-peers/bin/python"))
    with tempfile.TemporaryDirectory() as folder, hushed():
        main(parser.parse_args(), Path(folder, "store.zarr"))
