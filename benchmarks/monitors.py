"""The default probe and each pooling, beside scikit-learn's tuned logistic regression, on ten sets of `sae-probes`.

The sets are a seeded draw from its 113. All are fitted on the same texts, and scored by AUROC on the others.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from midstream.analyze import probe
from midstream.extract import extract
from midstream.store import Run
from midstream.system.terminal import hushed

MODEL, LAYER, SETS, TEXTS, TRAINED, CHARACTERS = "openai-community/gpt2", 6, 10, 700, 400, 300
POOLS = ("mean", "max", "attention")


def read(path: Path) -> pl.DataFrame:
    return pl.read_csv(pa.input_stream(f"{path}.zst").read(), infer_schema_length=None)


def extracted(path: Path, out: Path) -> Run:
    """Long texts keep their end, since the last token is where the sets are meant to be read."""
    texts = read(path).select(pl.col("prompt").str.tail(CHARACTERS), "target").drop_nulls()
    texts = texts.filter(pl.col("prompt").str.strip_chars() != "").unique("prompt", maintain_order=True)
    texts = texts[np.random.default_rng(0).permutation(texts.height)[:TEXTS]]
    texts = texts.with_columns(held=pl.int_range(pl.len()) >= TRAINED)
    options = {"sites": "resid_post", "layers": LAYER, "predict": False, "bos": True}
    return extract(MODEL, prompts=texts, out=out, **options).run()


def tuned(run: Run) -> float:
    """Ten strengths of the penalty, with and without standardising, chosen by five-fold AUROC."""
    values, index = (found := run.activations("resid_post", LAYER, at="last")).values, found.index
    held, labels = index["held"].to_numpy(), index["target"].to_numpy()
    steps = Pipeline([("scale", "passthrough"), ("fit", LogisticRegression(max_iter=1000))])
    grid = {"scale": ["passthrough", StandardScaler()], "fit__C": np.logspace(-5, 5, 10)}
    search = GridSearchCV(steps, grid, scoring="roc_auc").fit(values[~held], labels[~held])
    return float(roc_auc_score(labels[held], search.decision_function(values[held])))


def ours(run: Run, pool: str | None) -> list[float]:
    result = probe(run, target="target", test_where="held", group="example_id", pool=pool, recompute=True)
    return result.table.filter(metric="auroc")["score"].to_list()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", type=Path, help="keep the stores in this folder")
    parser.add_argument("--seed", type=int, default=0, help="of the draw of sets")
    args = parser.parse_args()
    data = next((Path(__file__).parents[1] / ".venv-peers").glob("lib/*/site-packages/sae_probes/data"))
    listed = read(data / "probing_datasets_MASTER.csv").filter(pl.col("Data type") == "Binary Classification")
    drawn, rows = np.random.default_rng(args.seed).permutation(listed.height)[:SETS], []
    print("| set | scikit-learn | default | " + " | ".join(POOLS) + " |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch, hushed():
        for path in (data / name for name in listed["Dataset save name"][drawn]):
            run = extracted(path, (args.stores or Path(scratch)) / f"{path.stem}.zarr")
            rows.append([tuned(run), *ours(run, None), *ours(run, ",".join(POOLS))])
            print(f"| {path.stem} | " + " | ".join(f"{each:.3f}" for each in rows[-1]) + " |", flush=True)
    print("| mean | " + " | ".join(f"{each:.3f}" for each in np.mean(rows, axis=0)) + " |")
