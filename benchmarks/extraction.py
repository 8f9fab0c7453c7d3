"""Extraction beside TransformerLens, nnsight, lmprobe and a bare forward pass. docs/speed.md has the method."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from timing import SMALL, ratios, spread
from transformers import AutoTokenizer

from midstream.tasks.arithmetic import Arithmetic

HERE = Path(__file__).parent
PEERS = "nnsight,transformer_lens,lmprobe"
BATCH_TOKENS = (256, 512, 1024, 2048)
TOLERANCE = {
    "float32": 1e-4,
    "bfloat16": 0.15,
}  # the second is how far torch's own bfloat16 can be from float32


def unshared_text(tokenizer: Any, count: int, length: int) -> list[str]:
    """Prompts of exactly `length` tokens, no two of which start with the same one."""
    words = sorted(word[1:] for word in tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{3,}", word))
    words = np.array([f" {word}" for word in words if len(tokenizer.encode(f" {word}")) == 1])
    rng = np.random.default_rng(0)
    return [first + "".join(rng.choice(words, length - 1)) for first in rng.permutation(words)[:count]]


class Timed(NamedTuple):
    seconds: dict[int, float]
    """For each batch size."""
    startup: float
    first: np.ndarray
    """The first prompt's activations."""
    array_bytes: int
    peak_bytes: int


def launch(job: dict[str, Any], python: str = sys.executable) -> Timed:
    with tempfile.TemporaryDirectory() as folder:
        began = time.time()
        command, given = [python, str(HERE / "contenders.py")], json.dumps(job | {"folder": folder})
        if (ended := subprocess.run(command, input=given, text=True, capture_output=True)).returncode:
            raise SystemExit(f"{job['tool']} failed:\n{ended.stderr}")
        result = json.loads(Path(folder, "result.json").read_text())
        return Timed(
            {int(size): value for size, value in result["seconds"].items()},
            result["startup_ended"] - began,
            np.load(Path(folder, "first.npy")),
            sum(path.stat().st_size for path in Path(folder).glob("**/activations/*/*")),
            result["peak"],
        )


def require_equal(tool: str, found: np.ndarray, ours: np.ndarray, dtype: str) -> float:
    """The largest relative error of a site."""
    ours = ours[2::2] if tool == "lmprobe" else ours
    error = (np.linalg.norm(found - ours, axis=(1, 2)) / np.linalg.norm(ours, axis=(1, 2))).max()
    if not error <= TOLERANCE[dtype]:
        raise SystemExit(f"{tool} and midstream differ by {error:.2g}")
    return error


def main(args: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if args.text:
        prompts = unshared_text(tokenizer, args.text, 64)
    else:
        task = Arithmetic(shots=args.shots)
        table = task.table.filter(a=args.first_operand) if args.first_operand else task.table
        prompts = [task.example(labels, tokenizer).prompt for labels in table.iter_rows(named=True)]
    # The peers get their prompts by length, longest first, which spares them nearly all padding.
    lengths = dict(zip(prompts, map(len, tokenizer(prompts)["input_ids"]), strict=True))
    sample = np.random.default_rng(0).permutation(prompts)[: args.sample].tolist()
    sample.sort(key=lambda prompt: -lengths[prompt])
    n_tokens = sum(lengths.values())

    def scale(size: int) -> float:
        """From the sample to the whole set, by the slots that their padded batches have."""
        whole, part = (
            sum(each[start] * len(each[start : start + size]) for start in range(0, len(each), size))
            for each in (sorted(map(lengths.get, chosen), reverse=True) for chosen in (prompts, sample))
        )
        return whole / part

    print(
        f"{args.model}, {args.dtype}: {len(prompts):,} prompts, {n_tokens:,} tokens; the others run {len(sample):,}"
    )

    common = {"model": args.model, "dtype": args.dtype, "device": args.device}
    own = common | {"tool": "midstream", "sizes": [0], "options": {"predict": False}}
    own |= {"prompts": list(dict.fromkeys([sample[0], *prompts]))}
    own |= {"shots": None if args.text or args.first_operand else args.shots}
    jobs = {"midstream": (own, sys.executable)}
    if args.predict:
        jobs["midstream, predicting"] = own | {"options": {}}, sys.executable
    for tool in args.against.split(","):
        sizes = (
            [args.batch]
            if args.batch
            else [min(size // lengths[sample[0]], len(sample)) for size in BATCH_TOKENS]
        )
        job = common | {"tool": tool, "prompts": sample, "sizes": sorted(set(sizes))}
        python = sys.executable if tool == "bare" else args.python
        if len(job["sizes"]) > 1:
            trial = launch(
                job | {"prompts": sample[:: max(len(sample) // (2 * max(sizes)), 1)]}, python
            ).seconds
            job["sizes"] = [min(trial, key=trial.__getitem__)]
        jobs[tool] = job, python

    work, whole, notes = defaultdict(list), defaultdict(list), {}
    for _ in range(args.repeats):
        for name, (job, python) in jobs.items():
            seconds, startup, first, size, _ = launch(job, python)
            ((batch, taken),) = seconds.items()
            work[name].append(taken * (1 if job["tool"] == "midstream" else scale(batch)))
            whole[name].append(work[name][-1] + startup)
            if job["tool"] == "midstream":
                ours, plain = first, 2 * n_tokens * first.shape[0] * first.shape[2]
                notes[name] = (
                    f"arrays of {size / 1e9:.2f} GB, against {plain / 1e9:.2f} as bfloat16 for every token"
                )
            else:
                notes[name] = f"batches of {job['sizes'][0]}"
                notes[name] += (
                    f", differs by {require_equal(name, first, ours, args.dtype):.0e}" if len(first) else ""
                )
    for name in jobs:
        times = [
            f"{spread(each[name], ' s')}, {ratios(each[name], each['midstream'])}" for each in (work, whole)
        ]
        print(f"  {name}: {times[0]}; with start-up {times[1]}; {notes[name]}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=".venv-peers/bin/python", help="an environment with peers.txt")
    parser.add_argument("--model", default=SMALL, help="of the Llama family")
    parser.add_argument("--dtype", default="float32", choices=TOLERANCE)
    parser.add_argument("--device", default="cpu", help="for midstream and `bare`; the peers stay on the CPU")
    parser.add_argument("--shots", type=int, default=0)
    parser.add_argument(
        "--first-operand", type=int, help="only this ninth of the set, which shares as the whole does"
    )
    parser.add_argument("--text", type=int, metavar="N", help="N prompts of 64 tokens with no shared prefix")
    parser.add_argument("--against", default=PEERS, help=f"some of {PEERS},bare")
    parser.add_argument(
        "--sample", type=int, help="the others run this many prompts, and their time is scaled up"
    )
    parser.add_argument("--batch", type=int, help="the others' batch size; by default each gets its best")
    parser.add_argument("--predict", action="store_true", help="also time midstream with predictions")
    parser.add_argument("--repeats", type=int, default=3)
    main(parser.parse_args())
