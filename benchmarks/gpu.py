"""The work that is meant for a GPU. It downloads nothing, prints each stage as it ends, and stops at nine minutes.

Each workload is sized from a measured rate, so that it takes about `--seconds`. Without a GPU, `writer`, `fed`
and `hollow` run in full, and the others run on a small model, which shows only that they work.
"""

import argparse
import faulthandler
import io
import itertools
import tempfile
from collections import defaultdict
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from gpu_bench import LENGTH, THIN, Bench, copy_of
from timing import ratios

from midstream.extract import load_model
from midstream.extract.pipeline.parts import Computation
from midstream.extract.pipeline.writer_pool import Delivery
from midstream.intervene import patch
from midstream.schemas.sites import Site
from midstream.tasks.arithmetic import Arithmetic

PROMPT, NEW, PAIRS = 16, 64, 20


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


def fed(bench: Bench) -> None:
    """The writers alone: each part is given tensors that are ready, and only the parts are timed."""
    bench.use(THIN, torch.bfloat16)
    ready = torch.randn(2**16, THIN["hidden_size"], dtype=torch.bfloat16, device=bench.device)
    size = min(bench.disk_rate * bench.args.seconds, bench.most_bytes)
    prompts, times = bench.texts(size / bench.row_bytes / LENGTH), defaultdict(list)

    def feed(computation: Computation, delivery: Delivery, _: object) -> list[Any]:
        layout, batches = computation.layout, itertools.cycle(ready.split(2048))
        rows = min(layout.part_rows, layout.n_rows - delivery.part.part * layout.part_rows)
        for left in range(rows, 0, -2048):
            for group, site in computation.arrays:
                delivery.add(group, site, next(batches)[:left], "")
        return []

    def timed(computation: Computation, run: Any = Computation.run) -> None:
        times[codec].append(bench.stage("its parts", partial(run, computation)))

    with mock.patch.multiple(Computation, _compute_part=feed, run=timed):
        for _ in range(bench.args.repeats):
            times["plain"].append(bench.writing(len(prompts) * LENGTH * bench.row_bytes))
            for codec in bench.args.codecs.split(","):
                bench.extraction(f"--codec {codec}", prompts, codec=codec)
                if not np.array_equal(
                    bench.run.array_rows(Site("resid_pre", 0), np.arange(64)), ready[:64].float().cpu()
                ):
                    raise SystemExit("The store differs from what the writers were given")
    for codec in bench.args.codecs.split(","):
        found = ratios(times["plain"], times[codec])
        print(f"the writers alone with --codec {codec}, against plain durable writes: {found}")


def _against_the_disk(bench: Bench, name: str) -> None:
    size = min(bench.disk_rate * bench.args.seconds, bench.most_bytes)
    prompts = bench.texts(size / bench.row_bytes / LENGTH)
    size, times = len(prompts) * LENGTH * bench.row_bytes, defaultdict(list)
    for _ in range(bench.args.repeats):
        times["plain"].append(bench.writing(size))
        for codec in bench.args.codecs.split(","):
            times[codec].append(bench.extraction(f"--codec {codec}", prompts, codec=codec))
            bench.require_equal()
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
    bench.require_equal()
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
    bench.require_equal()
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
    bench.require_equal()
    bench.report("the arithmetic set, against batched hooks that copy to host memory", hooked, ours, 2)


def generating(bench: Bench) -> None:
    bench.use_language_model()
    size, theirs, ours = 64 if bench.device.type == "cpu" else 256, [], []
    prompts = bench.texts(size, PROMPT)
    ids = bench.ids(prompts)
    plain = partial(bench.model.generate, ids, attention_mask=torch.ones_like(ids), do_sample=False)
    bench.stage("warming up", partial(plain, max_new_tokens=2))
    for _ in range(bench.args.repeats):
        theirs.append(bench.stage(f"model.generate on {size} prompts", partial(plain, max_new_tokens=NEW)))
        options = dict(generate=NEW, batch_size=size, layers=1, sites="resid_post")
        ours.append(bench.extraction(f"--generate {NEW}", prompts, **options))
    if bench.run.manifest.layout.n_tokens != size * (PROMPT + NEW):
        raise SystemExit("Some texts ended early, so the two have not done the same work")
    bench.require_equal()
    bench.report("generating and keeping a site, against model.generate", theirs, ours)


def patching(bench: Bench) -> None:
    """Every head of four layers, at all positions. Both sides compute in float32."""
    bench.use_language_model()
    texts, count = bench.texts(2 * PAIRS, PROMPT), len(bench.model.model.layers)
    prompts = {"prompt": texts, "answer": ["1", "2"] * PAIRS}
    prompts["clean"] = [number - 1 if number % 2 else None for number in range(2 * PAIRS)]
    bench.extraction("a run to patch", prompts, answer_column="answer", at="last", layers=0)
    layers, theirs, ours, found = list(range(0, count, count // 4)), [], [], {}
    wide = copy_of(bench.model, torch.float32)

    def hooks() -> None:
        answers = bench.ids(["1", "2"])[:, 0]
        found["hooks"] = _patch_with_hooks(
            wide, bench.ids(texts[::2]), bench.ids(texts[1::2]), answers, layers
        )

    def exact() -> None:
        options = dict(sites="z", layers=layers, at="all", sample=PAIRS, model=bench.loaded, recompute=True)
        with redirect_stderr(io.StringIO()):
            table = patch(bench.run, pairs="clean", **options)["patch_pairs"]
        found["ours"] = table.sort("layer", "head", "example_id")["change"].to_numpy()

    for _ in range(bench.args.repeats):
        theirs.append(bench.stage("a hook on one head at a time", hooks))
        ours.append(bench.stage("patch", exact))
    if not (gap := np.abs(found["ours"] - found["hooks"]).max() / np.abs(found["hooks"]).max()) < 0.01:
        raise SystemExit(f"The patches differ from plain hooks' by {gap:.2g} of the largest")
    print(
        f"exact patching, against batched hooks: {ratios(theirs, ours)}; they differ by {gap:.1g} of the largest"
    )


@torch.no_grad()
def _patch_with_hooks(
    model: Any, clean: torch.Tensor, corrupted: torch.Tensor, answers: torch.Tensor, layers: list[int]
) -> np.ndarray:
    """By layer, head and pair, the change in the first answer's lead over the second."""

    def lead(ids: torch.Tensor) -> torch.Tensor:
        return -model(ids, use_cache=False, logits_to_keep=1).logits[:, -1, answers].diff()[:, 0]

    def put(head: slice, _: Any, args: tuple[torch.Tensor]) -> None:
        args[0][..., head] = given[-1][..., head]

    base, size, given, changes = lead(corrupted), model.config.head_dim, [], []
    for projection in (model.model.layers[layer].self_attn.o_proj for layer in layers):
        with projection.register_forward_pre_hook(lambda _, args: given.append(args[0])):
            lead(clean)
        for start in range(0, given[-1].shape[-1], size):
            with projection.register_forward_pre_hook(partial(put, slice(start, start + size))):
                changes.append(lead(corrupted) - base)
    return torch.cat(changes).cpu().numpy()


def precision(bench: Bench) -> None:
    """The same weights in both dtypes. A trained model's errors differ: each run records its own."""
    bench.use_language_model()
    narrow = copy_of(bench.model, torch.bfloat16)
    models = {"bfloat16": narrow, "float32": copy_of(narrow, torch.float32)}
    prompts = bench.texts(bench.texts_a_second() * bench.args.seconds / 8)
    times, values = defaultdict(list), {}
    for dtype, model in models.items():
        loaded = load_model(model, tokenizer=bench.tokenizer)
        for _ in range(bench.args.repeats):
            times[dtype].append(
                bench.extraction(f"{len(prompts):,} texts in {dtype}", prompts, loaded, at="last")
            )
        values[dtype] = np.array(
            [bench.run.activations("resid_post", n, at="last").values for n in bench.run.layers]
        )
    errors = np.linalg.norm(values["bfloat16"] - values["float32"], axis=-1)
    errors /= np.linalg.norm(values["float32"], axis=-1)
    print(
        f"bfloat16, against float32: {ratios(times['float32'], times['bfloat16'])} as fast; its vectors are off by "
        f"{np.median(errors):.1%} of their length in the median, and by {errors.max():.1%} at most"
    )


if __name__ == "__main__":
    rows = {
        each.__name__: each
        for each in (last, everything, arithmetic, generating, patching, precision, writer, fed, hollow)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--folder", help="where to write. Default: the temporary folder")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--codecs", default="lz4,none")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument(
        "--limit", type=int, default=540, help="seconds until it prints each thread's place and ends"
    )
    args = parser.parse_args()
    faulthandler.dump_traceback_later(args.limit, exit=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        bench = Bench(args, Path(folder))
        for name in args.only:
            rows[name](bench)
