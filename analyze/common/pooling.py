"""One vector for a text, from those of its tokens. Texts are read some at a time, so long ones fit."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array, vstack

from ...schemas.sites import Names, Site, is_every_token, parse_marks
from ...store.added_sites import BLOCK_BYTES, places_by_value
from ...store.runs import KEY, Run
from ...store.selecting import stored_tokens
from ...system.errors import InputError, require_choice
from ...system.memory import FEWER, require_memory

FIXED = ("last", "mean", "max")
ATTENTION = "attention"
POOLS = (*FIXED, ATTENTION)
PLACE = [*KEY, "row_id"]


def grouped_as(at: Names | None, pooled: bool) -> Names | None:
    """The marks whose default group holds. Whole texts are related as their last tokens are."""
    return "last" if pooled and is_every_token(at) else at


def starts_of(sizes: np.ndarray) -> np.ndarray:
    return np.cumsum(sizes) - sizes


def attention_weights(logits: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The softmax of (tokens, …) within each text."""
    starts = starts_of(sizes)
    # Far lower ones would give denormal numbers, which slow a product many times over.
    shares = np.exp(np.maximum(logits - np.repeat(np.maximum.reduceat(logits, starts), sizes, axis=0), -40))
    return shares / np.repeat(np.add.reduceat(shares, starts), sizes, axis=0)


def pool_tokens(
    values: np.ndarray, sizes: np.ndarray, pool: str, query: np.ndarray | None = None
) -> np.ndarray:
    """(texts, width), from their tokens one after another."""
    starts = starts_of(sizes)
    if pool == "last":
        return values[starts + sizes - 1]
    if pool == "max":
        return np.stack([each.max(0) for each in np.split(values, starts[1:])])
    weights = np.repeat(1 / sizes, sizes) if query is None else attention_weights(values @ query, sizes)
    members = weights.astype(values.dtype), np.arange(len(values)), np.append(starts, len(values))
    return csr_array(members, (len(sizes), len(values))) @ values


class Texts:
    """Examples, with the tokens of each that are pooled."""

    def __init__(self, run: Run, tokens: pl.DataFrame, starts: np.ndarray, sizes: np.ndarray) -> None:
        self.run, self.tokens, self.starts, self.sizes = run, tokens, starts, sizes

    @classmethod
    def choose(
        cls, run: Run, at: Names | None, where: str | None, labels: Sequence[str | None]
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """An index with a line for each example, at the last of its tokens; and all those tokens."""
        run.look_for(*labels)
        for label in filter(None, labels):
            if label not in run.columns("examples") and label in run.columns("tokens", "marks"):
                raise InputError(
                    f"--pool gives one sample for each example, and {label} is a label of tokens."
                )
            require_choice("label", label, run.columns("examples"))
        tokens = _chosen_tokens(run, parse_marks(at), where).unique(KEY).sort(KEY)
        if tokens.is_empty():
            raise InputError(f"No token of {run.name!r} is left where {where}.")
        lasts = tokens.unique("example_id", keep="last", maintain_order=True)
        examples = run.lines_of("examples", lasts["example_id"])
        return lasts.join(examples, on="example_id", maintain_order="left"), tokens

    @classmethod
    def of(cls, run: Run, tokens: pl.DataFrame, index: pl.DataFrame) -> Self:
        """Those of some lines of that index."""
        ids, wanted = tokens["example_id"].to_numpy(), index["example_id"].to_numpy()
        starts = np.searchsorted(ids, wanted)
        return cls(run, tokens, starts, np.searchsorted(ids, wanted, "right") - starts)

    def __getitem__(self, lines: np.ndarray) -> "Texts":
        return Texts(self.run, self.tokens, self.starts[lines], self.sizes[lines])

    def places(self, lines: np.ndarray) -> np.ndarray:
        """Of some texts' tokens, in `tokens`."""
        sizes = self.sizes[lines]
        return np.arange(sizes.sum()) + np.repeat(self.starts[lines] - starts_of(sizes), sizes)

    def read(self, site: Site, lines: np.ndarray) -> np.ndarray:
        return self.run.values(site, self.tokens[self.places(lines)])

    def blocks(self, width: int) -> list[np.ndarray]:
        """Whole texts, in the order in which they are stored."""
        order = np.argsort(self.tokens["row_id"].to_numpy()[self.starts + self.sizes - 1], kind="stable")
        numbers = starts_of(self.sizes[order]) // max(BLOCK_BYTES // (4 * width), 1)
        return [order[places] for _, places in places_by_value(numbers)]

    def _pooled(
        self, site: Site, pool: str, query: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for lines in self.blocks(self.run.width_of(site)):
            yield lines, pool_tokens(self.read(site, lines), self.sizes[lines], pool, query)

    def pooled(self, site: Site, pool: str, query: np.ndarray | None = None) -> np.ndarray:
        shape = len(self.sizes), self.run.width_of(site)
        require_memory(4 * shape[0] * shape[1], f"{shape[0]:,} pooled values of {site}", FEWER)
        out = np.empty(shape, np.float32)
        for lines, values in self._pooled(site, pool, query):
            out[lines] = values
        return out

    def sparse(self, site: Site, pool: str) -> csr_array:
        lines, values = zip(
            *((lines, csr_array(each)) for lines, each in self._pooled(site, pool)), strict=True
        )
        return csr_array(vstack(values, "csr"))[np.argsort(np.concatenate(lines))]

    @cached_property
    def first_position(self) -> int | None:
        """If every text is pooled from one position to its end, that position."""
        own = self.tokens[self.starts].with_columns(size=self.sizes)
        lengths = pl.concat(piece.group_by("example_id").len("end") for piece in self.run.pieces("tokens"))
        own = own.join(lengths, on="example_id")
        whole = (own["position"] + own["size"] == own["end"]).all()
        return int(own["position"][0]) if whole and own["position"].n_unique() == 1 else None


def _chosen_tokens(run: Run, marks: list[str], where: str | None) -> pl.DataFrame:
    if "mean" in marks:
        raise InputError("--at mean is already one vector for a text. Pool the tokens with --at all.")
    if marks not in ([], ["all"]):
        return run.samples(at=marks, where=where).select(PLACE)
    if "all" not in run.manifest.settings.at:
        raise run.lacks(["every token"])
    empty = pl.DataFrame(schema=dict.fromkeys(PLACE, pl.Int64))
    tokens = pl.concat([empty, *stored_tokens(run, where, PLACE)], how="vertical_relaxed")
    return (
        tokens.filter(run.unruined("activations", tokens["row_id"].to_numpy()))
        if run.spared.sites
        else tokens
    )
