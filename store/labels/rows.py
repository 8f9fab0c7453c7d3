"""What a user's table adds to a run: which of its columns are the key, and which are labels."""

from functools import partial

import polars as pl

from ...schemas.examples import Mark
from ...schemas.sites import Names, parse_names
from ...system.errors import InputError, require_choice
from ...tasks.readers.records import Records
from ...tasks.tagging import Tagging
from .added import KEYS
from .matching import ROW, match, one_each
from .own_text import OwnText
from .places import place_marks
from .saving import Additions, Saver


class Rows:
    def __init__(
        self, saver: Saver, records: Records, key: Names | None, labels: Names | None, of_query: bool
    ) -> None:
        """In the result of a query, `example_id`, `position` and `mark` are sure to mean ours."""
        self.saver, self.records, self.own_text = saver, records, OwnText(saver.run.manifest)
        if records.frame.is_empty():
            raise InputError("There are no rows of labels.")
        if records.problems:
            line = min(records.problems)
            raise InputError(
                f"The labels cannot be used: at {records.place(line)}, {records.problems[line]}."
            )
        saver.notes += records.notes
        self._keep_own_run()
        self.of_query = of_query
        self.labels = None if labels is None else [records.column(name) for name in parse_names(labels)]
        named = saver.run.manifest.task.options.get("text_column")
        self.text = next(iter(records.find("prompt") or records.find(named or "text")), None)
        if self.text in saver.table("examples").columns[2:]:  # it was a label at extraction too
            self.text = None
        self.keys = self._named_keys(parse_names(key)) or self._usual_key()
        position, self.mark = (self._ours(name) for name in ("position", "mark"))
        if position and (self.mark or not key):
            self.keys[position] = "position"
        if self.mark and "position" not in self.keys.values():  # the rows are about marks that the run has
            self.keys[self.mark], self.mark = "mark", None

    def additions(
        self, words: str | None, tags: Names | None, spans: str | None, decimal: str | None
    ) -> Additions:
        saver, records = self.saver, self.records
        tagging = Tagging(records, words, tags, spans, saver.table("examples").columns)
        table, pairs = match(records, self.keys, saver.table, self.own_text, decimal, saver.notes)
        self._require_same_prompts(pairs)
        used = (*self.keys, self.text, self.mark, *tagging.columns)
        names = self.labels or [name for name in records.frame.columns if name not in used]
        self._require_same_table(table, names)
        lines = pairs.with_columns(
            records.values(name, decimal, saver.notes).gather(pairs[ROW]).alias(_apart(name))
            for name in names
        )
        if self.mark:
            marks = records.frame[self.mark].cast(pl.String).str.strip_chars().gather(pairs[ROW])
            lines = lines.with_columns(mark=marks).drop("_nth", strict=False)
            return Additions(marks=one_each(records, lines, KEYS["marks"][:-1], saver.notes))
        found = Additions({table: one_each(records, lines, KEYS[table], saver.notes)})
        if tagging.names:
            if table != "examples":
                raise InputError(
                    "Words and spans belong to whole examples, so their key cannot name a token."
                )
            self.own_text.require_known()
            rows = pairs.unique("example_id", keep="first", maintain_order=True).rows()
            found.marks = place_marks(
                saver, ((own, partial(self._tagged, tagging, row)) for own, row in rows)
            )
        return found

    def _named_keys(self, key: list[str]) -> dict[str, str]:
        """For each column that is part of the key, the run's."""
        known = {name.lower(): name for name in self.saver.columns(*KEYS)}
        keys = {}
        for item in key:
            theirs, _, ours = (each.strip() for each in item.partition("="))
            column = self.records.column(theirs)
            ours = ours or ("prompt" if column == self.text else theirs)
            require_choice("column of the run", known.get(ours.lower(), ours), known.values())
            keys[column] = known[ours.lower()]
        return keys

    def _usual_key(self) -> dict[str, str]:
        examples, (found, *_) = self.saver.table("examples"), self.records.find("example_id") or [None]
        manifest = self.saver.run.manifest
        other = "prompt_id" if manifest.task.generation else None
        if manifest.options.get("window") and not self.records.find("window", "document_id"):
            other = "document_id"
        other = "label_example_id" if "label_example_id" in examples.columns else other
        doubtful = other and not self.of_query and not examples[other].equals(examples["example_id"])
        if found and not doubtful:
            return {found: "example_id"}
        of_parts = manifest.options.get("window") or (other == "prompt_id" and self.records.find("sample"))
        if self.text and not (found and of_parts):
            return {self.text: "prompt"}
        if found:
            raise InputError(
                f"{found} could be the run's example_id or its {other}. Give --key example_id, or "
                f"--key example_id={other}."
            )
        shared = self.records.find(*examples.columns)
        raise InputError(
            "Labels are matched by example_id or by the prompt, never by their order, and these have neither. Add "
            f"one, or match by another column with --key THEIRS=OURS{', such as --key ' + shared[0] if shared else ''}."
        )

    def _ours(self, name: str) -> str | None:
        """The column `position` or `mark`, unless it is a label of the user's, as it may have been at extraction."""
        found = [each for each in self.records.find(name) if each not in (*self.keys, *(self.labels or ()))]
        theirs = f"label_{name}" in map(str.lower, self.saver.table("examples").columns)
        is_label = theirs and not self.of_query and not self.records.find(f"label_{name}")
        return found[0] if found and not is_label else None

    def _require_same_table(self, table: str, names: list[str]) -> None:
        if table != "examples" and (
            moved := [name for name in names if name in self.saver.table("examples").columns[5:]]
        ):
            raise InputError(
                f"These rows are about {table}, since they have {' and '.join(self.keys)}, and {moved[0]} is a label "
                "of whole examples. Name the columns to add with --labels; any of them is then no part of the key."
            )

    def _tagged(self, tagging: Tagging, row: int, own: str) -> list[Mark]:
        """A chat template may have trimmed the row's text."""
        text = (self.records.frame[self.text][row] if self.text else None) or own
        if (trimmed := text.find(own)) < 0:
            raise InputError(f"its text is not that of {self.records.place(row)}")
        return [
            mark.moved(-trimmed) for mark in tagging.marks(row, text) if mark.span[1] <= trimmed + len(own)
        ]

    def _keep_own_run(self) -> None:
        """The result of a query has lines of every run."""
        records, run = self.records, self.saver.run
        if "run" in records.frame.columns and set(records.frame["run"]) <= set(run.store.runs):
            rows = (records.frame["run"] == run.name).arg_true().to_numpy()
            if len(rows):
                records.places = rows + 1 if records.places is None else records.places[rows]
                records.frame = records.frame[rows]
            records.frame = records.frame.drop("run", "analysis_id", strict=False)

    def _require_same_prompts(self, pairs: pl.DataFrame) -> None:
        """Ids from another file would match all the same."""
        manifest = self.saver.run.manifest
        if (
            not self.text
            or self.text in (*self.keys, *self.records.nested)
            or manifest.task.options.get("fill")
        ):
            return
        both = pairs.join(self.saver.table("examples").select("example_id", "prompt"), on="example_id")
        both = both.with_columns(_text=self.records.frame[self.text].cast(pl.String).gather(both[ROW]))
        for row, example_id, stored, text in (
            both.select(ROW, "example_id", "prompt", "_text").drop_nulls().rows()
        ):
            cut = manifest.options.get("truncate") and text.startswith(self.own_text.of(stored))
            cut = cut or (manifest.options.get("window") and self.own_text.of(stored) in text)
            if text and not cut and not self.own_text.agrees(text, stored):
                raise InputError(
                    f"The key of {self.records.place(row)} is that of example {example_id}, but its {self.text} is "
                    f"{text[:60]!r} and that example's {self.own_text.of(stored)[:60]!r}. To match by the text, give "
                    f"--key {self.text}."
                )


def _apart(name: str) -> str:
    """A label's name, which no key has."""
    return f"label_{name}" if name in (*KEYS["marks"], ROW) else name
