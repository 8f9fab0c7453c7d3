"""Generating with edits, and with activations kept, beside transformers' `generate`. docs/speed.md has the method."""

import argparse
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from timing import SMALL, ratios, spread
from transformers import AutoModelForCausalLM, AutoTokenizer

from midstream.extract import extract, load_model
from midstream.extract.engine.generation import Generator
from midstream.intervene import editing, steer
from midstream.system.terminal import hushed

PROMPT_TOKENS, LAYER = 24, 15


class Race:
    def __init__(self, new_tokens: int, repeats: int, out: Path) -> None:
        self.new_tokens, self.repeats, self.out = new_tokens, repeats, out
        self.tokenizer = AutoTokenizer.from_pretrained(SMALL, padding_side="left")
        self.theirs: Any = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
        self.ours = load_model(SMALL, dtype="float32")
        self.run = extract(self.ours, prompts=self.prompts(1), layers=LAYER, out=out / "steered").run()
        self.vector = np.random.default_rng(0).standard_normal(self.run.width)

    def prompts(self, count: int) -> list[str]:
        """Pieces of the licence, which share no start."""
        ids = self.tokenizer.encode(" ".join((Path(__file__).parents[1] / "LICENSE").read_text().split()))
        starts = np.random.default_rng(0).choice(len(ids) - PROMPT_TOKENS, count, replace=False)
        return [self.tokenizer.decode(ids[start : start + PROMPT_TOKENS]) for start in starts]

    def generate(self, prompts: list[str], batch: int, **options: Any) -> list[list[int]]:
        """It computes each line of a batch to the end, so all of those count as its work."""
        found = []
        for start in range(0, len(prompts), batch):
            inputs = self.tokenizer(prompts[start : start + batch], return_tensors="pt", padding=True)
            output = self.theirs.generate(
                **inputs,
                max_new_tokens=self.new_tokens,
                do_sample=False,
                return_dict_in_generate=True,
                **options,
            )
            found += output.sequences[:, inputs["input_ids"].shape[1] :].tolist()
        return found

    def race(self, title: str, ways: dict[str, Callable[[], list[list[int]]]], same: str) -> None:
        """By the time a token. The first way is the baseline, and the way `same` must begin with its texts."""
        seconds, texts, inner, run = defaultdict(list), {}, [], Generator.run

        def timed(*args: Any) -> Any:
            start = time.perf_counter()
            found = run(*args)
            inner.append(time.perf_counter() - start)
            return found

        for _ in range(self.repeats):
            for name, way in ways.items():
                inner.clear()
                start = time.perf_counter()
                with mock.patch.object(Generator, "run", timed):
                    texts[name] = way()
                tokens = sum(map(len, texts[name])) / 1000
                seconds[name].append((time.perf_counter() - start) / tokens)
                if name == "steer":
                    seconds["steer's generating alone"].append(sum(inner) / tokens)
        first, *others = seconds
        pairs = list(zip(texts[first], texts[same], strict=True))[:: 2 if same == "steer" else 1]
        if differing := sum(theirs[: len(ours)] != ours for theirs, ours in pairs):
            raise SystemExit(f"{title}: {differing} of {len(pairs)} texts differ")
        print(f"{title}. {first}: {spread(seconds[first], ' ms')} a token")
        for name in others:
            print(f"  {name}: {ratios(seconds[first], seconds[name])}", flush=True)

    def steering(self, batch: int) -> None:
        """`steer` writes each prompt with and without the edit, so the others write each twice."""
        prompts = self.prompts(max(batch, 2))
        twice = [each for each in prompts for _ in range(2)]

        def edited() -> list[list[int]]:
            with editing(self.theirs, self.vector, layer=LAYER):
                return self.generate(twice, batch)

        def steered() -> list[list[int]]:
            options = {
                "strengths": "1",
                "controls": 0,
                "batch_size": batch,
                "max_new_tokens": self.new_tokens,
            }
            result = steer(
                self.run,
                layer=LAYER,
                direction=self.vector,
                prompts=prompts,
                model=self.ours,
                recompute=True,
                **options,
            )
            return result.table["token_ids"].to_list()

        ways = {"generate": lambda: self.generate(twice, batch), "editing": edited, "steer": steered}
        self.race(f"Steering, in batches of {batch}", ways, "steer")

    def extraction(self, count: int, batch: int) -> None:
        prompts = self.prompts(count)

        def extracted(**options: Any) -> list[list[int]]:
            shutil.rmtree(out := self.out / "kept", ignore_errors=True)
            store = extract(
                self.ours, prompts=prompts, generate=self.new_tokens, batch_size=batch, out=out, **options
            )
            tokens = store.run().tokens.filter("generated")
            return tokens.group_by("example_id", maintain_order=True).agg("token_id")["token_id"].to_list()

        ways = {
            "generate with output_hidden_states": lambda: self.generate(
                prompts, batch, output_hidden_states=True
            ),
            "extract": extracted,
            "extract --at mean": lambda: extracted(at="mean"),
        }
        self.race(f"Extracting {count} texts, in batches of {batch}", ways, "extract")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steer", type=int, nargs="*", default=[1, 16], help="batch sizes")
    parser.add_argument("--extract", type=int, nargs="*", default=[64], help="batch sizes")
    parser.add_argument("--texts", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, hushed():
        race = Race(args.new_tokens, args.repeats, Path(folder))
        for size in args.steer:
            race.steering(size)
        for size in args.extract:
            race.extraction(args.texts, size)
