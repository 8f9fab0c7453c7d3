"""A run's Parquet tables."""

from collections.abc import Callable, Iterator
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
        self.ranks = np.argsort(job.plan.order)

    def files(self) -> dict[str, Callable[[Path], object]]:
        groups = self.corpus.stretches(TOKENS_PER_GROUP)
        return {
            "tables/examples.parquet": lambda path: self._write(path, map(self._examples, groups)),
            "tables/tokens.parquet": lambda path: self._write(path, map(self.tokens, groups)),
            "tables/marks.parquet": lambda path: self._write(path, iter([self.corpus.marks])),
        }

    @cached_property
    def answers(self) -> pl.DataFrame:
        return self.job.handler.answers(self.corpus, self.outputs)

    def tokens(self, examples: slice | None = None) -> pl.DataFrame:
        """The lines for some examples, or all."""
        corpus, examples = self.corpus, examples or slice(0, len(self.corpus))
        starts = corpus.starts[examples.start : examples.stop + 1]
        lengths = np.diff(starts)
        table = pl.DataFrame(
            {"example_id": np.repeat(corpus.labels["example_id"][examples].to_numpy(), lengths)}
        )
        rows = np.concatenate(list(map(self.job.plan.rows, self.ranks[examples])))
        table = table.with_columns(
            position=np.arange(starts[0], starts[-1]) - np.repeat(starts[:-1], lengths),
            token_id=pl.lit(None, pl.Int64),
            token=pl.lit(None, pl.String),
            row_id=pl.Series(rows).replace(-1, None),
        )
        return self.job.handler.describe_tokens(table, corpus, self.outputs, examples)

    def _examples(self, examples: slice) -> pl.DataFrame:
        labels, texts = (
            self.corpus.labels[examples],
            map(self.corpus.text, range(examples.start, examples.stop)),
        )
        table = labels.select("example_id", pl.Series("prompt", list(texts), pl.String))
        table = table.hstack(self.answers[examples]).hstack(labels.drop("example_id").get_columns())
        if not self.job.plan.means:
            return table
        averaged = ~self.job.unaveraged(self.corpus)[examples]
        return table.with_columns(mean_row=pl.when(averaged).then(pl.Series(self.ranks[examples])))

    def _write(self, path: Path, groups: Iterator[pl.DataFrame]) -> None:
        tables = (group.select(pl.lit(self.job.name).alias("run"), pl.all()).to_arrow() for group in groups)
        first = next(tables)
        with pq.ParquetWriter(path, first.schema, compression="zstd") as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)
