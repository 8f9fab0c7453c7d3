"""The texts that steering gave."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import polars as pl

from ...analyze.common.overview import Overview
from ...analyze.common.result import Result
from ...analyze.common.sentences import last_words
from ...schemas.findings import Finding

if TYPE_CHECKING:
    import altair as alt

SHOWN = 3
STRANGE, LOOPING = 3, 0.5
"""A sentence points out a perplexity of this many times the unedited text's, and this share of repeats."""


def repeated_share(tokens: Sequence[int]) -> float:
    """Of the runs of three tokens, the share that came before. A loop has a low perplexity, and shows here."""
    triples = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return 1 - len(set(triples)) / len(triples) if triples else 0.0


def summarise(texts: pl.DataFrame) -> pl.DataFrame:
    unedited = pl.col("token_ids").filter(pl.col("edit") == "none").first().over("prompt_id", "sample")
    lines = texts.with_columns(changed=pl.col("token_ids") != unedited).group_by(
        "strength", "edit", maintain_order=True
    )
    return lines.agg(
        pl.len().cast(pl.Int64).alias("n"),
        pl.mean("changed"),
        pl.median("perplexity"),
        pl.mean("repeated", "n_tokens"),
    )


class SteerTextResult(Result):
    kind = "steered"
    title = "Steered text"
    caption = (
        "What the model writes under each edit, beside a random direction of the same length. The perplexity is "
        "the unedited model's, and is high for broken text; a loop shows in the share that repeats. These are "
        "examples, and no test."
    )
    order = 6
    shown = ("steered_texts", "steered_results")

    @property
    def function_name(self) -> str:
        return "steer"

    @property
    def firsts(self) -> list[pl.DataFrame]:
        """For each of the first prompts, its first sample under each edit, with one random direction."""
        lines = self.table.filter(pl.col("direction") <= 1, sample=0)
        return lines.partition_by("prompt_id", maintain_order=True)[:SHOWN]

    def displays(self) -> list[pl.DataFrame]:
        keys = ["strength", "edit"] if self.params["ablate"] is None else ["edit"]
        frames = [
            part.select(
                *keys,
                "perplexity",
                "repeated",
                pl.col("text").alias(f"after {last_words(part['prompt'][0], 80)!r}"),
            )
            for part in self.firsts
        ]
        if (summary := self["steered_results"])["n"].max() == 1:
            return frames
        return [*frames, summary.select(*keys, pl.exclude("run", "analysis_id", "strength", "edit"))]

    def overview(self) -> Overview:
        first, count = self.displays()[0], self.table["prompt_id"].n_unique()
        return Overview(
            "What the model writes" + f", for the first of {count} prompts" * (count > 1), first, form=".3g"
        )

    def conclude(self) -> Finding:
        summary, params = self["steered_results"], self.params
        (unedited,), steered = summary.filter(edit="none").to_dicts(), summary.filter(edit="steered")
        median = "median " if unedited["n"] > 1 else ""
        text = f"The unedited model gives its own text a {median}perplexity of {unedited['perplexity']:.3g}."
        if steered.height:
            text = (
                f"Editing {params['site']} of layer{'s' * (not params['layers'].isdigit())} {params['layers']} changed "
                f"{round((steered['changed'] * steered['n']).sum())} of {steered['n'].sum()} texts. {text}"
            )
        if (strange := steered.filter(pl.col("perplexity") > STRANGE * unedited["perplexity"])).height:
            text += f" {_where(strange)} it is over {STRANGE} times that."
        if (looping := steered.filter(pl.col("repeated") > LOOPING)).height:
            text += f" {_where(looping)} the text mostly repeats itself."
        if self.table.height > sum(part.height for part in self.firsts):
            text += f" The table steered_texts has all {self.table.height:,}."
        return Finding(text, caveat="These are examples, and no test.")

    def chart(self) -> "alt.TopLevelMixin":
        from .texts_chart import steered_chart

        return steered_chart(self.firsts, self.params)


def _where(lines: pl.DataFrame) -> str:
    strengths: list[Any] = lines["strength"].drop_nulls().to_list()
    return f"At strength {', '.join(f'{each:g}' for each in strengths)}" if strengths else "With the edit"
