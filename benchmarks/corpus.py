"""A corpus of up to a hundred million tokens through a tiny model: time, memory, shuffled reading, and refusals."""

import argparse
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from timing import SMALL, peak_bytes, ratios, spread

DOCUMENT, WINDOW, PER_FILE, BATCH = 1000, 256, 1000, 4096
QUERY = "select topic, token, count(*), avg(position) from tokens join examples using (run, example_id) group by all"
WHERE = "position > 0 and topic < 7"
CAP = 6 * 2**30


def prepare(folder: Path, tokens: int, width: int) -> None:
    """A model, and documents of random words as frequent as Zipf's law says. A token's embedding holds its length."""
    import torch
    from scale import thin_model
    from transformers import AutoTokenizer

    tokenizer, rng = AutoTokenizer.from_pretrained(SMALL), np.random.default_rng(0)
    known = sorted(
        (number, word) for word, number in tokenizer.get_vocab().items() if re.fullmatch("Ġ[a-z]+", word)
    )
    words = pl.Series([" " + word[1:] for _, word in known])
    model = thin_model(tokenizer, width)
    model.model.embed_tokens.weight.data[[number for number, _ in known], 0] = (
        torch.tensor(words.str.len_chars().to_list()) / 100
    )
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "text").mkdir()
    chances = 1 / np.arange(1, len(words) + 1)
    for number in range(tokens // DOCUMENT // PER_FILE):
        drawn = words[rng.choice(len(words), DOCUMENT * PER_FILE, p=chances / chances.sum())]
        texts = drawn.reshape((PER_FILE, DOCUMENT)).arr.join("")
        pl.DataFrame({"text": texts, "topic": rng.integers(8, size=PER_FILE)}).write_parquet(
            folder / f"text/{number:03}.parquet"
        )


def extracting(folder: Path, codec: str = "lz4") -> Callable[[], object]:
    import datasets  # noqa: F401 - start-up is not timed

    import midstream.extract.pipeline.execution  # noqa: F401
    from midstream.extract import extract

    options = {"window": WINDOW, "sites": "resid_post", "predict": False, "dtype": "float32", "codec": codec}
    return partial(extract, folder / "model", dataset=str(folder / "text"), out=folder / codec, **options)


def epoch(folder: Path) -> Callable[[], object]:
    from midstream.store import ActivationDataset, open_store

    def work() -> str:
        dataset = ActivationDataset(
            open_store(folder / "lz4").run(), "resid_post", 0, where=WHERE, batch_size=BATCH
        )
        return f"{sum(map(len, dataset)):,} samples"

    return work


def probing(folder: Path) -> Callable[[], object]:
    from midstream.analyze import probe
    from midstream.store import open_store

    def work() -> str:
        found = probe(
            open_store(folder / "lz4").run(), target="length(token)", at="all", where=WHERE, sample=100
        )
        return f"R² {found.table['score'][0]:.3f}"

    return work


def querying(folder: Path) -> Callable[[], object]:
    from midstream.store import sql

    return lambda: f"{sql(folder / 'lz4', QUERY)['count_star()'].sum():,} tokens"


def labelling(folder: Path) -> Callable[[], object]:
    from midstream.store import label, open_store

    return lambda: (
        f"{label(open_store(folder / 'lz4').run(), sql='topic % 2 as odd')['values'][0]:,} examples"
    )


def encoding(folder: Path) -> Callable[[], object]:
    """A random autoencoder of 128 features, of which four fire."""
    from safetensors.numpy import save_file

    import midstream.analyze.autoencoders.describing  # noqa: F401 - start-up is not timed
    from midstream.analyze import features
    from midstream.store import open_store

    weights = np.random.default_rng(0).standard_normal((128, 16), np.float32)
    tensors = {
        "encoder.weight": weights,
        "encoder.bias": 0 * weights[:, 0],
        "W_dec": weights / 32,
        "b_dec": 0 * weights[0],
    }
    (sae := folder / "layers.0").mkdir(exist_ok=True)
    save_file(tensors, sae / "sae.safetensors")
    (sae / "cfg.json").write_text(json.dumps({"k": 4}))
    return lambda: (
        f"{features(open_store(folder / 'lz4').run(), sae=sae, min_explained=-np.inf).summary['tokens']:,} tokens"
    )


WORK = {
    "extract": extracting,
    "epoch": epoch,
    "probe": probing,
    "sql": querying,
    "label": labelling,
    "features": encoding,
}


def one(name: str, folder: Path) -> None:
    work, start = WORK[name](folder), time.perf_counter()
    print(json.dumps([str(work()), time.perf_counter() - start, peak_bytes()]))


def sizes(args: argparse.Namespace) -> None:
    """Each piece of work in a process of its own."""
    for millions in args.millions:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(args.keep or scratch, str(millions))
            if not folder.exists():
                prepare(folder, millions * 10**6, 16)
            for name in args.only:
                command = [
                    sys.executable,
                    "-c",
                    "import sys, corpus; corpus.one(sys.argv[1], corpus.Path(sys.argv[2]))",
                ]
                printed = subprocess.check_output([*command, name, folder], cwd=Path(__file__).parent)
                result, seconds, peak = json.loads(printed)
                figures = f"{seconds:.1f} s, {seconds / millions:.2f} µs a token, {peak / 1e9:.2f} GB"
                print(f"{millions} M, {name}: {figures}; {result}", flush=True)
            if millions == max(args.millions):
                refusals(folder / "lz4")


def refusals(store: Path) -> None:
    """Work that holds every token, in a process whose address space is capped."""
    for words in (
        ["probe", store, "--target", "token_id", "--at", "all"],
        ["probe", store, "--target", "token_id", "--at", "all", "--where", WHERE],
        ["probe", store, "--target", "topic"],
        ["label", store, "--sql", "position % 2 as second"],
        ["sql", store, "from tokens"],
    ):
        start, cap = time.perf_counter(), partial(resource.setrlimit, resource.RLIMIT_AS, (CAP, CAP))
        ended = subprocess.run(
            [sys.executable, "-m", "midstream.cli", *words], preexec_fn=cap, capture_output=True, text=True
        )
        print(
            words[0], *words[2:], f"({time.perf_counter() - start:.0f} s):", ended.stderr[-300:], flush=True
        )


def uncached(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def reading(args: argparse.Namespace) -> None:
    """A shuffled epoch from the disk, against reading its files in order, and against decoding them from memory."""
    from midstream.store import ActivationDataset
    from midstream.store.disk.shards import ShardShape, read_whole

    with tempfile.TemporaryDirectory() as scratch:
        prepare(folder := Path(scratch), 10**6, 768)
        for codec in ("lz4", "none"):
            run = extracting(folder, codec)().run()  # type: ignore
            files = sorted(run.folder.path().glob("activations/*/c.*"))
            dataset = ActivationDataset(run, "resid_post", 0, tokens=True, batch_size=BATCH)
            shape, shard = ShardShape.of(run.manifest, "activations/resid_post_0"), files[0].read_bytes()
            ways = {
                "the disk in order": partial(in_order, files),
                "the codec on one core": lambda shape=shape, shard=shard, files=files: [
                    len(read_whole(shard, shape, np.arange(0, shape.part_rows, shape.chunk_rows)))
                    for _ in files
                ],
                "a shuffled epoch": lambda dataset=dataset: [
                    batch["example_id"].numpy() for batch in dataset
                ],
            }
            times: dict[str, list[float]] = {name: [] for name in ways}
            for _ in range(args.repeats):
                for name, work in ways.items():
                    uncached(files)
                    start, found = time.perf_counter(), work()
                    times[name].append(time.perf_counter() - start)
            size = sum(each.stat().st_size for each in files) / 1e6
            for name, own in times.items():
                rates = spread([size / each for each in own], " MB/s", 0)
                print(
                    f"{codec}, {name}: {rates}; the epoch has {ratios(own, times['a shuffled epoch'])} of it",
                    flush=True,
                )
            shutil.rmtree(folder / codec)
        mixing(found)


def in_order(files: list[Path]) -> None:
    room = bytearray(2**22)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(room):
                pass


def mixing(batches: list[np.ndarray]) -> None:
    """From each batch's example ids, beside a perfect shuffle of them."""
    ids = np.concatenate(batches)
    for name, order in (("the epoch", ids), ("a perfect shuffle", np.random.default_rng(0).permutation(ids))):
        counts = [
            np.unique(batch, return_counts=True)[1]
            for batch in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
        ]
        pairs = np.mean([(each * (each - 1)).sum() / BATCH / (BATCH - 1) for each in counts])
        print(
            f"{name}: {np.mean(list(map(len, counts))):,.0f} texts in a batch; {pairs:.3%} of its pairs share a text; "
            f"the correlation of a text's place with its turn is {np.corrcoef(order, np.arange(len(order)))[0, 1]:.3f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["sizes", "reading"])
    parser.add_argument(
        "--millions", type=int, nargs="+", default=[1, 10, 100], help="the largest takes 12 GB of disk"
    )
    parser.add_argument("--only", nargs="+", default=list(WORK), choices=WORK)
    parser.add_argument("--keep", help="a folder for the corpora and their stores")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    {"sizes": sizes, "reading": reading}[args.work](args)
