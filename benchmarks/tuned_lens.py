"""A tuned lens on 50,000 tokens of Python's language reference: its held-out KL, and its cost."""

import argparse
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import polars as pl
from timing import peak_bytes
from transformers import AutoTokenizer

from midstream.analyze import tune_lens
from midstream.extract import extract


def paragraphs(model: str, tokens: int) -> pl.DataFrame:
    """The first that have 30 words or more, and under 400 tokens."""
    texts = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    texts = [text for text in texts if len(text.split()) >= 30]
    lengths = list(map(len, AutoTokenizer.from_pretrained(model)(texts, verbose=False)["input_ids"]))
    table = pl.DataFrame({"prompt": texts, "length": lengths}).filter(pl.col("length") < 400)
    return table.filter(pl.col("length").cum_sum() <= tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=50_000)
    parser.add_argument("--layers", help="those to tune")
    parser.add_argument("--store", help="keep the store here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        out, prompts = args.store or Path(folder, "store"), paragraphs(args.model, args.tokens)
        run = extract(args.model, prompts=prompts, out=out, dtype="float32", predict=False).run()
        start = time.perf_counter()
        result = tune_lens(run, layers=args.layers, recompute=True)
        print(result.displays()[0].write_csv(float_precision=3), result.sentence(), sep="\n")
        print(
            f"{time.perf_counter() - start:.0f} s; {peak_bytes() / 1e9:.1f} GB at most, with the extraction"
        )
