"""Extraction as a GPU sees it. It downloads nothing, prints each stage as it ends, and stops at five minutes.

Each workload is sized from a measured rate, so that it takes about `--seconds`. Without a GPU, `writer` and
`hollow` run in full, and the others run on a small model, which shows only that they work.
"""

import argparse
import faulthandler
import io
import os
import shutil
import tempfile
import time
from collections import defaultdict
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
from midstream.tasks.arithmetic import Arithmetic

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
            config = LlamaConfig(**{"vocab_size": len(self.tokenizer), "tie_word_embeddings": True} | shape)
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

    def texts(self, count: float) -> list[str]:
        words = np.random.default_rng(0).integers(WORDS, size=(max(int(count), 2), LENGTH))
        words[:, 0] = np.arange(len(words)) % WORDS
        return ["".join(f"w{word} " for word in line) for line in words]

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

    def extraction(self, name: str, prompts: list[str], **options: Any) -> float:
        def work() -> None:
            with redirect_stderr(io.StringIO()):
                self.run: Run = extract(
                    self.loaded, prompts=prompts, out=self.out, predict=False, **options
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

    def report(self, what: str, theirs: list[float], ours: list[float], target: float) -> None:
        beyond = [max(each - self.fixed, 1e-9) for each in ours]
        print(
            f"{what}: {ratios(theirs, ours)}, for a target of {target}×; {spread(ours, ' s')} against "
            f"{spread(theirs, ' s')}; {ratios(theirs, beyond)} without what any run costs",
            flush=True,
        )

    def require_equal(self, prompt: str) -> None:
        with torch.no_grad():
            ids = self.tokenizer(prompt, return_tensors="pt")["input_ids"].to(self.device)
            expected = (
                self.model.model(ids, output_hidden_states=True).hidden_states[2][0, -1].float().cpu().numpy()
            )
        found = self.run.activations("resid_post", 1, at="last", where="example_id = 0").values[0]
        if not (error := np.linalg.norm(found - expected) / np.linalg.norm(expected)) < 0.05:
            raise SystemExit(f"The store differs from plain transformers by {error:.2g}")


def writer(bench: Bench) -> None:
    """A model that costs almost nothing, which is how a GPU looks to the writers."""
    bench.use(THIN, torch.bfloat16)
    _against_the_disk(bench, "a thin model")


class Scaling(torch.nn.Module):
    """Stands for attention, which returns a pair, or for the MLP."""

    def __init__(self, like: torch.Tensor) -> None:
        super().__init__()
        self.factor = torch.nn.Parameter(like.new_tensor(0.1))

    def forward(self, stream: torch.Tensor | None = None, **named: Any) -> Any:
        return (self.factor * named["hidden_states"], None) if stream is None else self.factor * stream


def hollow(bench: Bench) -> None:
    """On a CPU, the thin model's norms still cost as much as the writing. This one has none."""
    bench.use(dict(THIN), torch.bfloat16)
    for layer in bench.model.model.layers:
        layer.self_attn, layer.mlp = (Scaling(bench.model.lm_head.weight) for _ in range(2))
        layer.input_layernorm, layer.post_attention_layernorm = torch.nn.Identity(), torch.nn.Identity()
    bench.measure_fixed_cost()
    _against_the_disk(bench, "a hollow model")


def _against_the_disk(bench: Bench, name: str) -> None:
    size = min(bench.disk_rate * bench.args.seconds, bench.most_bytes)
    prompts = bench.texts(size / bench.row_bytes / LENGTH)
    size, times = len(prompts) * LENGTH * bench.row_bytes, defaultdict(list)
    for _ in range(bench.args.repeats):
        times["plain"].append(bench.writing(size))
        for codec in bench.args.codecs.split(","):
            times[codec].append(bench.extraction(f"--codec {codec}", prompts, codec=codec))
            bench.require_equal(prompts[0])
    for codec in bench.args.codecs.split(","):
        bench.report(
            f"{name} with --codec {codec}, against plain durable writes", times["plain"], times[codec], 0.7
        )


def last(bench: Bench) -> None:
    bench.use_language_model()
    prompts, bare, ours = bench.texts(bench.texts_a_second() * 2 * bench.args.seconds), [], []
    for _ in range(bench.args.repeats):
        bare.append(bench.forward(f"a bare pass over {len(prompts):,} texts", prompts))
        ours.append(bench.extraction("--at last", prompts, at="last"))
    bench.require_equal(prompts[0])
    bench.report("--at last, against a bare forward pass", bare, ours, 0.85)


def everything(bench: Bench) -> None:
    bench.use_language_model()
    size = min(bench.disk_rate * bench.args.seconds, bench.most_bytes)
    prompts = bench.texts(min(bench.texts_a_second() * bench.args.seconds, size / bench.row_bytes / LENGTH))
    slower, ours = [], []
    for _ in range(bench.args.repeats):
        bare = bench.forward(f"a bare pass over {len(prompts):,} texts", prompts)
        slower.append(max(bare, bench.writing(len(prompts) * LENGTH * bench.row_bytes)))
        ours.append(bench.extraction("every token and site", prompts))
    bench.require_equal(prompts[0])
    bench.report("every token and site, against the slower of the pass and the disk", slower, ours, 0.7)


def arithmetic(bench: Bench) -> None:
    bench.use_language_model()
    prompts = [f"{expression} = " for expression in Arithmetic().table["expression"]]
    prompts = prompts if bench.device.type == "cuda" else prompts[:1000]
    layers, kept, hooked, ours = bench.model.model.layers, [], [], []
    for _ in range(bench.args.repeats):
        inputs = [layers[0], *(layer.post_attention_layernorm for layer in layers)]
        hooks = [
            each.register_forward_pre_hook(lambda _, args: kept.append(args[0].to("cpu", copy=True)))
            for each in inputs
        ]
        hooks += [
            each.register_forward_hook(lambda _, args, out: kept.append(out.to("cpu", copy=True)))
            for each in layers
        ]
        hooked.append(bench.forward(f"hooks over {len(prompts):,} expressions", prompts))
        for hook in hooks:
            hook.remove()
        kept.clear()
        ours.append(bench.extraction("the arithmetic set", prompts))
    bench.require_equal(prompts[0])
    bench.report("the arithmetic set, against batched hooks that copy to host memory", hooked, ours, 2)


if __name__ == "__main__":
    rows = {each.__name__: each for each in (last, everything, arithmetic, writer, hollow)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--folder", help="where to write. Default: the temporary folder")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--codecs", default="lz4,none")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument(
        "--limit", type=int, default=300, help="seconds until it prints each thread's place and ends"
    )
    args = parser.parse_args()
    faulthandler.dump_traceback_later(args.limit, exit=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        bench = Bench(args, Path(folder))
        for name in args.only:
            rows[name](bench)
