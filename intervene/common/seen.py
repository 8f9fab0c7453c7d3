"""The prompts that took part in choosing a circuit, which no later test of it may use."""

from collections.abc import Collection

import polars as pl
import xxhash

from ...store.runs import Run
from ...system.errors import InputError
from ...system.inputs import remark
from .pairs import group_label

SEEN = "seen"
"""The result's array with their digests."""


def digest_of(prompt: str) -> int:
    """What tells a prompt in another run, whose ids are not these."""
    return xxhash.xxh3_64_intdigest(prompt.encode())


def unseen(run: Run, ids: list[int], seen: Collection[int], group: str | None) -> list[int]:
    """Those whose group has no prompt among the digests that were `seen`."""
    if not seen:
        return ids
    examples = run.examples
    used = pl.Series([digest_of(each) in seen for each in examples["prompt"]])
    related = examples.with_columns(_used=used).filter(
        pl.col("_used").any().over(group_label(run, group, "last"))
    )
    if not (kept := sorted(set(ids) - set(related["example_id"]))):
        raise InputError(
            "All these prompts took part in choosing that circuit. Extract others to test it on."
        )
    if len(kept) < len(ids):
        remark(
            f"Left out {len(ids) - len(kept):,} examples that took part in choosing the circuit, or are related to "
            "one that did."
        )
    return kept
