"""Stored labels that go with the target closely enough for an edit of one to move the other."""

from collections.abc import Collection

import polars as pl

from ...schemas.tables import PREFERENCE, RESERVED
from ...store.answers import answer_label, wrong_label
from ...store.labels.added import ALL_LABELS
from ...store.runs import Run

CLOSE = 0.3


def find_rivals(
    run: Run, lines: pl.DataFrame, target: str, apart: Collection[str | None]
) -> tuple[list[str], list[str]]:
    """The rivals, closest first; and the labels that never disagree with the target, so that no test can part them.

    Closeness is Goodman and Kruskal's λ: the share of wrong guesses at the target that knowing the label saves. A label
    with far more values, such as the very word, would save them all and be no rival.
    """
    if not run.kind.has_tokenizer:
        return [], []
    run.look_for(ALL_LABELS)
    skipped = {
        *RESERVED,
        *PREFERENCE,
        *run.derived,
        *apart,
        target,
        answer_label(run),
        run.answers.right,
        wrong_label(run),
    }
    values, usual = lines[target].n_unique(), int(lines[target].unique_counts().to_numpy().max())
    closeness = {}
    for name in run.examples.columns:
        column = lines[name]
        if name in skipped or column.dtype.is_nested() or usual == lines.height:
            continue
        if column.n_unique() <= min(2 * values, lines.height / 4):
            guessed = (
                lines.group_by(name, target)
                .len("_count")
                .group_by(name)
                .agg(pl.max("_count"))["_count"]
                .sum()
            )
            closeness[name] = (guessed - usual) / (lines.height - usual)
    rivals = sorted(
        (name for name, each in closeness.items() if CLOSE <= each < 1), key=lambda name: -closeness[name]
    )
    return rivals, [name for name, each in closeness.items() if each == 1]
