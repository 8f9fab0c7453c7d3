"""Lining up the samples of several runs of the same examples."""

from collections.abc import Sequence

import polars as pl

from ...schemas.tables import PREFERENCE, TABLES
from ...schemas.turns import REPLY_PART
from ...store.labels.expressions import NEXT_TOKEN
from ...store.labels.own_text import OwnText
from ...store.runs import Run
from ...system.errors import InputError
from .near_duplicates import NEAR_DUPLICATES


def common_samples(
    runs: Sequence[Run], indexes: list[pl.DataFrame], notes: list[str], reads_labels: bool = True
) -> list[pl.DataFrame]:
    """The samples that all runs have, lined up. A mark's positions can differ between tokenizers."""
    if len(indexes) == 1:
        return indexes
    key = ["example_id", *(["mark"] if "mark" in indexes[0].columns else []), "_nth"]
    numbered = [index.with_columns(_nth=pl.int_range(pl.len()).over(key[:-1])) for index in indexes]
    shared = numbered[0].select(key)
    for index in numbered[1:]:
        shared = shared.join(index, on=key, how="semi", maintain_order="left")
    if shared.is_empty():
        raise InputError("The runs have no example in common.")
    aligned = [
        shared.join(index, on=key, how="left", maintain_order="left").drop("_nth") for index in numbered
    ]
    own = {
        *TABLES["examples"],
        *TABLES["tokens"],
        "mark",
        "mean_row",
        *PREFERENCE,
        REPLY_PART,
        "output",
        "error",
        NEXT_TOKEN,
        NEAR_DUPLICATES,
    }
    labels = [
        name for name in aligned[0].columns if name not in own and all(name in each for each in aligned)
    ]
    texts = [
        each.with_columns(OwnText(run.manifest).of_column(pl.col("prompt")).str.strip_chars())
        for run, each in zip(runs, aligned, strict=True)
    ]

    def agree(name: str) -> bool:
        return all(each[name].equals(texts[0][name]) for each in texts)

    known_by_text = not reads_labels and runs[0].kind.has_tokenizer and agree("prompt")
    for name in [] if known_by_text else labels or ["prompt"]:
        if not agree(name):
            raise InputError(
                f"The runs are not of the same examples: one example_id has different values of {name}."
            )
    notes.append(f"The runs are compared on the {shared.height:,} samples that they have in common.")
    return aligned


def same_tokens(runs: Sequence[Run]) -> bool:
    """Whether the examples that two runs share are cut into the same tokens."""
    one, other = (
        run.tokens.group_by("example_id").agg(
            pl.col("token" if run.kind.has_tokenizer else run.kind.input_column).alias("own")
        )
        for run in runs
    )
    both = one.join(other, on="example_id")
    return both["own"].equals(both["own_right"])


def require_same_tokens(runs: Sequence[Run]) -> None:
    if not same_tokens(runs):
        raise InputError(
            f"{runs[0].name} and {runs[1].name} have different tokens, through their tokenizers, a BOS or a chat "
            "template, so they can be set side by side only at marks, such as --at last."
        )
