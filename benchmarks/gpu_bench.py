"""What the workloads of gpu.py share: a model, a store, a clock and the disk."""

import argparse
import copy
import io
import os
import shutil
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timing import ratios, spread
from tokenizers import Regex, Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from midstream.extract import extract, load_model
from midstream.store import Run

WORDS = 4096
LENGTH = 128
BARE_TOKENS = 16_384
THIN = dict(hidden_size=1024, num_hidden_layers=24, intermediate_size=8, num_attention_heads=1, head_dim=8)
LLAMA_3B = dict(hidden_size=3072, num_hidden_layers=28, intermediate_size=8192, num_attention_heads=24)
LLAMA_3B |= dict(num_key_value_heads=8, vocab_size=128_256)
SMALL = dict(hidden_size=256, num_hidden_layers=4, intermediate_size=704, num_attention_heads=4)


def make_tokenizer() -> PreTrainedTokenizerFast:
    """It has made-up words, and splits an expression as Llama 3 does."""
    signs = [*"0123456789()a? ", *(f" {sign}" for sign in "+-*/=(")]
    pieces = [*signs, *(f"w{number} " for number in range(WORDS))]
    raw = Tokenizer(WordLevel({piece: place for place, piece in enumerate(pieces)}, unk_token="?"))
    raw.pre_tokenizer = pre_tokenizers.Split(Regex(r"w\d+ |\d| ?[^\s\d]| "), "isolated")
    return PreTrainedTokenizerFast(tokenizer_object=raw, pad_token="?")


def copy_of(model: Any, dtype: torch.dtype) -> Any:
    """Converting a model would round its rotary frequencies too."""
    with model.device:
        made = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), dtype=dtype).eval()
    made.load_state_dict(model.state_dict())
    return made


class Bench:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.out, self.device = args, folder / "store.zarr", torch.device(args.device)
        self.tokenizer, self.began, self.shape = make_tokenizer(), time.perf_counter(), None
        self.most_bytes = min(shutil.disk_usage(folder).free / 3, 3e10)
        self.disk_rate = 2**28 / self.stage("a first durable write", lambda: self.write(2**28))

    def stage(self, name: str, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        now = time.perf_counter()
        print(f"[{now - self.began:5.1f} s] {name}: {now - start:.2f} s", flush=True)
        return now - start

    def use(self, shape: dict[str, int], dtype: torch.dtype) -> None:
        """Random weights, made on the device: on the host that alone takes minutes."""

        def build() -> None:
            config = LlamaConfig(
                **{"vocab_size": len(self.tokenizer), "tie_word_embeddings": True, "eos_token_id": None}
                | shape
            )
            with self.device:
                self.model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

        if self.shape is shape:
            return
        self.shape, self.model, self.loaded = shape, None, None
        self.stage("building the model", build)
        self.loaded = load_model(self.model, tokenizer=self.tokenizer)
        self.row_bytes = (2 * shape["num_hidden_layers"] + 1) * shape["hidden_size"] * dtype.itemsize
        self.measure_fixed_cost()

    def measure_fixed_cost(self) -> None:
        self.extraction("hashing the weights, and a first run", self.texts(2))
        self.fixed = self.extraction("what any run costs: checks, readout and catalog", self.texts(2))

    def use_language_model(self) -> None:
        if self.device.type == "cpu":
            self.use(SMALL, torch.float32)
        else:
            self.use(LLAMA_3B, torch.bfloat16)

    def texts(self, count: float, length: int = LENGTH) -> list[str]:
        words = np.random.default_rng(0).integers(WORDS, size=(max(int(count), 2), length))
        words[:, 0] = np.arange(len(words)) % WORDS
        return ["".join(f"w{word} " for word in line) for line in words]

    def ids(self, texts: list[str]) -> torch.Tensor:
        return self.tokenizer(texts, return_tensors="pt")["input_ids"].to(self.device)

    def write(self, size: int) -> None:
        """Plain writes of random bytes, forced onto the disk."""
        block = os.urandom(2**22)
        with self.out.with_name("plain").open("xb") as file:
            for _ in range(-(-size // len(block))):
                file.write(block)
            file.flush()
            os.fsync(file.fileno())

    def clear(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.with_name("plain").unlink(missing_ok=True)
        os.sync()

    def writing(self, size: int) -> float:
        self.clear()
        return self.stage(f"plain durable writes of {size / 1e9:.1f} GB", lambda: self.write(size))

    def extraction(self, name: str, prompts: Any, model: Any = None, **options: Any) -> float:
        def work() -> None:
            with redirect_stderr(io.StringIO()):
                self.run: Run = extract(
                    model or self.loaded, prompts=prompts, out=self.out, predict=False, **options
                ).run()

        self.clear()
        return self.stage(name, work)

    @torch.no_grad()
    def forward(self, name: str, prompts: list[str]) -> float:
        """With no unembedding. The prompts are tokenised, and sorted by length, before the clock starts."""
        ids = sorted(self.tokenizer(prompts)["input_ids"], key=len, reverse=True)
        size = (BARE_TOKENS if self.device.type == "cuda" else 2048) // len(ids[0])
        batches = [
            self.tokenizer.pad({"input_ids": ids[start : start + size]}, return_tensors="pt")["input_ids"]
            for start in range(0, len(ids), size)
        ]

        def work() -> None:
            for batch in batches:
                self.model.model(batch.to(self.device), use_cache=False)

        return self.stage(name, work)

    def texts_a_second(self) -> float:
        trial = self.texts(256 if self.device.type == "cuda" else 32)
        self.forward("warming up", trial)
        return len(trial) / self.forward("a trial pass", trial)

    def report(self, what: str, theirs: list[float], ours: list[float], target: float | None = None) -> None:
        beyond = [max(each - self.fixed, 1e-9) for each in ours]
        aim = f", for a target of {target}×" if target else ""
        print(
            f"{what}: {ratios(theirs, ours)}{aim}; {spread(ours, ' s')} against "
            f"{spread(theirs, ' s')}; {ratios(theirs, beyond)} without what any run costs",
            flush=True,
        )

    def require_equal(self) -> None:
        """At the last token of the first example."""
        with torch.no_grad():
            ids = torch.tensor(
                [self.run.tokens.filter(example_id=0)["token_id"].to_list()], device=self.device
            )
            expected = (
                self.model.model(ids, output_hidden_states=True).hidden_states[2][0, -1].float().cpu().numpy()
            )
        at = None if "all" in self.run.manifest.settings.at else "last"
        found = self.run.activations("resid_post", 1, at=at, where="example_id = 0").values[-1]
        if not (error := np.linalg.norm(found - expected) / np.linalg.norm(expected)) < 0.05:
            raise SystemExit(f"The store differs from plain transformers by {error:.2g}")
