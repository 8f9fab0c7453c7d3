"""One tool getting the activations of some prompts, in a process of its own. `extraction.py` starts it.

It reads a job as JSON and writes `result.json`, with the seconds taken once the model was loaded, and
`first.npy`, with the first prompt's activations (sites, tokens, width). Only `midstream` imports this project.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timing import peak_bytes

Job = dict[str, Any]
Work = Callable[[list[str], int], Callable[[], Any]]
"""Does the timed work at a batch size, and returns a function that fetches the first prompt's activations."""


def batches(prompts: list[str], size: int) -> list[list[str]]:
    return [prompts[start : start + size] for start in range(0, len(prompts), size)]


def load(job: Job) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=getattr(torch, job["dtype"]))
    return model.to(job["device"]), AutoTokenizer.from_pretrained(job["model"], padding_side="right")


def midstream(job: Job) -> Work:
    import midstream.extract.pipeline.execution  # noqa: F401 - `extract` would import it, which is start-up
    from midstream.extract import extract

    model, tokenizer = load(job)

    def work(prompts: list[str], _: int) -> Callable[[], Any]:
        task = {"prompts": prompts} if job["shots"] is None else {"shots": job["shots"]}
        out = Path(job["folder"], "store.zarr")
        run = extract(model, tokenizer=tokenizer, out=out, **task, **job["options"]).run()
        example = run.examples.filter(prompt=prompts[0])["example_id"][0]
        return lambda: [
            run.activations(*site, where=f"example_id = {example}").values for site in run.manifest.sites
        ]

    return work


def bare(job: Job) -> Work:
    """Plain transformers, with no unembedding, keeping nothing."""
    model, tokenizer = load(job)

    def work(prompts: list[str], size: int) -> Callable[[], Any]:
        for batch in batches(prompts, size):
            model.model(
                **tokenizer(batch, padding=True, return_tensors="pt").to(model.device), use_cache=False
            )
        torch.zeros(1, device=model.device).item()  # waits for a GPU
        return list

    return work


def nnsight(job: Job) -> Work:
    import nnsight

    model = nnsight.TransformersModel(job["model"], dispatch=True, dtype=getattr(torch, job["dtype"]))
    model.tokenizer.padding_side = "right"

    def trace(batch: list[str]) -> Any:
        with model.trace(
            model.tokenizer(batch, padding=True, return_tensors="pt"), use_cache=False
        ) as tracer:
            saved = nnsight.save([model.model.layers[0].input])
            for layer in model.model.layers:
                saved += [layer.post_attention_layernorm.input, layer.output]
            tracer.stop()
        return saved

    def work(prompts: list[str], size: int) -> Callable[[], Any]:
        kept = [trace(batch) for batch in batches(prompts, size)]
        return lambda: [site[0].float() for site in kept[0]]

    return work


def transformer_lens(job: Job) -> Work:
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(
        job["model"], device="cpu", dtype=getattr(torch, job["dtype"])
    )
    depth = model.cfg.n_layers
    names = ["blocks.0.hook_resid_pre"]
    names += [f"blocks.{layer}.hook_resid_{end}" for layer in range(depth) for end in ("mid", "post")]

    def work(prompts: list[str], size: int) -> Callable[[], Any]:
        kept = [
            model.run_with_cache(
                model.to_tokens(batch, prepend_bos=False, padding_side="right"),
                names_filter=names,
                stop_at_layer=depth,
            )[1]
            for batch in batches(prompts, size)
        ]
        return lambda: [kept[0][name][0].float() for name in names]

    return work


def lmprobe(job: Job) -> Work:
    """It can only take each layer's output, which is half of the sites."""
    from lmprobe import set_cache_backend
    from lmprobe.backends import resolve_backend
    from lmprobe.extract import extract, load_batch_layer, load_manifest

    set_cache_backend(job["folder"])
    resolve_backend("local", job["model"], "cpu", dtype=getattr(torch, job["dtype"])).model  # noqa: B018 - it stays loaded

    def work(prompts: list[str], size: int) -> Callable[[], Any]:
        options = {"remote": False, "backend": "local", "device": "cpu", "dtype": job["dtype"]}
        out = extract(
            job["model"], prompts, "all", output_dir=f"{size}-{len(prompts)}", batch_size=size, **options
        )
        found = (load_batch_layer(out, layer, 0) for layer in load_manifest(out).layers)
        return lambda: [values[0][mask[0].bool()].float() for values, mask in found]

    return work


@torch.no_grad()
def main(job: Job) -> None:
    work = {each.__name__: each for each in (midstream, bare, nnsight, transformer_lens, lmprobe)}[
        job["tool"]
    ](job)
    seconds, loaded = {}, time.time()
    if job["tool"] != "midstream":
        work(job["prompts"][:2], 2)
    for size in job["sizes"]:
        start = time.perf_counter()
        fetch = work(job["prompts"], size)
        seconds[size] = time.perf_counter() - start
    result = {"seconds": seconds, "startup_ended": loaded, "peak": peak_bytes()}
    np.save(Path(job["folder"], "first.npy"), np.array([np.asarray(site) for site in fetch()]))
    Path(job["folder"], "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.load(sys.stdin))
