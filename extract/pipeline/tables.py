"""A run's Parquet tables."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from ...store.vocabulary import token_texts
from .corpus import Corpus
from .plan import Plan

TOKENS_PER_GROUP = 500_000


class RunTables:
    """`outputs` has what the parts recorded for each example, by its index in the corpus."""

    def __init__(
        self, run: str, corpus: Corpus, plan: Plan, outputs: dict[int, list[Any]], tokenizer: Tokenizer | None
    ) -> None:
        self.run, self.corpus, self.plan, self.outputs, self.tokenizer = run, corpus, plan, outputs, tokenizer

    def write_examples(self, path: Path) -> None:
        corpus = self.corpus
        judged = [(self.tokenizer and self.outputs.get(index)) or [None] * 3 for index in range(len(corpus))]
        schema = {"prediction": pl.String, "correct": pl.Boolean, "answer_logprob": pl.Float64}
        table = corpus.labels.select("example_id").hstack(corpus.prompts.select("prompt"))
        table = table.hstack(pl.DataFrame(judged, schema, orient="row"))
        table = table.hstack(corpus.labels.drop("example_id").get_columns())
        if self.plan.means:
            table = table.with_columns(mean_row=np.argsort(self.plan.order))
        self._write(path, table)

    def write_marks(self, path: Path) -> None:
        self._write(path, self.corpus.marks)

    def write_tokens(self, path: Path) -> None:
        bounds = np.unique(self.corpus.starts[:-1] // TOKENS_PER_GROUP, return_index=True)[1].tolist()
        groups = map(self._tokens, bounds, [*bounds[1:], len(self.corpus)])
        tables = (self._named(group).to_arrow() for group in groups)
        first = next(tables)
        with pq.ParquetWriter(path, first.schema, compression="zstd") as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)

    def mse(self) -> float | None:
        """A toy model's mean squared error, leaving out each sequence's first prediction."""
        if self.tokenizer or not self.outputs:
            return None
        errors = self._tokens(0, len(self.corpus)).drop_nulls("expected")
        later = errors.filter(pl.int_range(pl.len()).over("example_id") > 0)
        return later.select((pl.col("error") ** 2).mean()).item()

    def _tokens(self, first: int, stop: int) -> pl.DataFrame:
        corpus = self.corpus
        starts = corpus.starts[first : stop + 1]
        lengths, span = np.diff(starts), slice(starts[0], starts[-1])
        tokens = corpus.tokens[span]
        if self.tokenizer:
            distinct, places = np.unique(tokens, return_inverse=True)
            ids, texts = (
                tokens.astype(np.int64),
                pl.Series(token_texts(self.tokenizer, distinct.tolist()))[places],
            )
        else:
            ids, texts = (
                pl.Series([None] * len(tokens), dtype=pl.Int64),
                pl.Series([None] * len(tokens), dtype=pl.String),
            )
        table = pl.DataFrame(
            {
                "example_id": np.repeat(corpus.labels["example_id"][first:stop].to_numpy(), lengths),
                "position": np.arange(starts[0], starts[-1]) - np.repeat(starts[:-1], lengths),
                "token_id": ids,
                "token": texts,
                "row_id": pl.Series(self.plan.token_rows[span]).replace(-1, None),
            }
        )
        if self.tokenizer:
            return table
        outputs = (
            [value for index in range(first, stop) for value in self.outputs[index][0]]
            if self.outputs
            else None
        )
        return table.with_columns(
            input=tokens.view(np.float32).astype(float),
            output=pl.lit(None, pl.Float64) if outputs is None else pl.Series(outputs),
            expected=corpus.prompts["expected"][first:stop].explode(),
        ).with_columns(error=pl.col("output") - pl.col("expected"))

    def _named(self, table: pl.DataFrame) -> pl.DataFrame:
        return table.select(pl.lit(self.run).alias("run"), pl.all())

    def _write(self, path: Path, table: pl.DataFrame) -> None:
        pq.write_table(self._named(table).to_arrow(), path, compression="zstd")
