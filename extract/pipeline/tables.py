"""A run's Parquet tables."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from .handlers import Outputs
from .job import Job

TOKENS_PER_GROUP = 500_000


class RunTables:
    def __init__(self, job: Job, outputs: Outputs) -> None:
        self.job, self.corpus, self.outputs = job, job.corpus, outputs

    def files(self) -> dict[str, Callable[[Path], object]]:
        return {
            "tables/examples.parquet": self._write_examples,
            "tables/tokens.parquet": self._write_tokens,
            "tables/marks.parquet": lambda path: self._write(path, self.corpus.marks),
        }

    @cached_property
    def answers(self) -> pl.DataFrame:
        return self.job.handler.answers(self.corpus, self.outputs)

    def tokens(self, first: int = 0, stop: int | None = None) -> pl.DataFrame:
        """The lines for the examples from `first` up to `stop`."""
        corpus, examples = self.corpus, slice(first, stop or len(self.corpus))
        starts = corpus.starts[first : examples.stop + 1]
        lengths = np.diff(starts)
        table = pl.DataFrame(
            {"example_id": np.repeat(corpus.labels["example_id"][examples].to_numpy(), lengths)}
        )
        table = table.with_columns(
            position=np.arange(starts[0], starts[-1]) - np.repeat(starts[:-1], lengths),
            token_id=pl.lit(None, pl.Int64),
            token=pl.lit(None, pl.String),
            row_id=pl.Series(self.job.plan.token_rows[starts[0] : starts[-1]]).replace(-1, None),
        )
        return self.job.handler.describe_tokens(table, corpus, self.outputs, examples)

    def _write_examples(self, path: Path) -> None:
        corpus, plan = self.corpus, self.job.plan
        table = (
            corpus.labels.select("example_id").hstack(corpus.prompts.select("prompt")).hstack(self.answers)
        )
        table = table.hstack(corpus.labels.drop("example_id").get_columns())
        if plan.means:
            table = table.with_columns(mean_row=np.argsort(plan.order))
        self._write(path, table)

    def _write_tokens(self, path: Path) -> None:
        bounds = np.unique(self.corpus.starts[:-1] // TOKENS_PER_GROUP, return_index=True)[1].tolist()
        groups = map(self.tokens, bounds, [*bounds[1:], len(self.corpus)])
        tables = (self._named(group).to_arrow() for group in groups)
        first = next(tables)
        with pq.ParquetWriter(path, first.schema, compression="zstd") as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)

    def _named(self, table: pl.DataFrame) -> pl.DataFrame:
        return table.select(pl.lit(self.job.name).alias("run"), pl.all())

    def _write(self, path: Path, table: pl.DataFrame) -> None:
        pq.write_table(self._named(table).to_arrow(), path, compression="zstd")
