"""Saving labels and marks beside a run, in place of any of the same names."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from ...schemas.manifest import Analysis
from ...schemas.spelling import AnswerRules
from ...schemas.tables import PREFERENCE, RESERVED, label_name
from ...system.atomic import digest_json
from ...system.errors import DamageError, InputError
from ...system.inputs import Inputs
from ...tasks.marking import OURS
from ...tasks.replies import ANSWER
from ..disk.results import analysis_id, save_analysis
from ..run_sql import Access, RunSql
from .added import ALL_LABELS, ALL_MARKS, KEYS, KIND, MARK, PLACES, RESCORED, SITE, keyed, rules_in
from .expressions import NEXT_TOKEN
from .tables import LabelledRun, digest_of

VERSION = 1
OUR_MARKS = (*OURS, "first_generated", "last_generated")
GENERATED = ("continuation", "stopped", "prompt_id", "sample", "generated")
SUMMARY = {"name": pl.String, "of": pl.String, "type": pl.String, "values": pl.Int64, "missing": pl.Int64}


@dataclass
class Additions:
    """What one source gives."""

    labels: dict[str, pl.DataFrame] = field(default_factory=dict)
    """By the run's table: its key, and the labels of some of its lines."""
    marks: pl.DataFrame | None = None
    """All the lines of some marks, with their labels."""


class Saver:
    """It reads the run without any damaged labels, since saving them again is their repair."""

    def __init__(self, run: LabelledRun, notes: list[str], access: Access = Access.FILES) -> None:
        self.run, self.notes = run, notes
        self.added = run.store.added_to(run, skip_damaged=True)
        self._tables: dict[str, pl.DataFrame] = {}
        self._own_tokens = pl.read_parquet(run.checked("tables/tokens.parquet"), n_rows=0, glob=False).drop(
            "run"
        )
        """Their columns alone, since a label for examples needs none of the lines."""
        self._token_columns = self.added.apply("tokens", self._own_tokens, skip_damaged=True).columns
        self._names = {column.lower(): column for column in self.columns(*KEYS)}
        self._names |= {name.lower(): name for name in self.added.digests}
        rules = rules_in(run.manifest, self.added)
        self._against = rules and rules.against
        self.sql = RunSql(run.store, run.name, run.id, self.added, self.table, self.columns, access)

    def table(self, name: str) -> pl.DataFrame:
        if name not in self._tables:
            self._tables[name] = self.added.apply(name, self.run.own_table(name), skip_damaged=True)
        return self._tables[name]

    def columns(self, *names: str) -> list[str]:
        found = (self._token_columns if name == "tokens" else self.table(name).columns for name in names)
        return [column for own in found for column in own]

    def save(self, additions: Additions, params: dict[str, Any], read: Inputs) -> pl.DataFrame:
        """All of it or none is saved. Returns a line for each label and mark. `read` is what they follow from."""
        wanted, places = {name: self._named(name, each) for name, each in additions.labels.items()}, None
        if additions.marks is not None:
            places, wanted["marks"] = self._marks(self._named("marks", additions.marks))
        tables, holds, homes, lines = {}, {}, {}, []
        for mark, own in (places.partition_by("mark", as_dict=True) if places is not None else {}).items():
            name, before = MARK + mark[0], self.table("marks").filter(mark=mark[0]).select(own.columns)
            if (changed := not before.equals(own)) or self._made_otherwise(name, params):
                holds[name], homes[name] = digest_of(own), "marks"
                self._note_lost(mark[0], wanted["marks"].columns)
            lacking = self.table("examples").height - own["example_id"].n_unique()
            lines.append((mark[0], "examples", "mark", own.height, lacking, changed, before.height > 0))
        for table, frame in wanted.items():
            changes = []
            for label in (name for name in frame.columns if name not in KEYS[table]):
                values = _filled(frame, table, label)
                changed = self._differs(table, values) or (table == "marks" and bool(holds))
                if (changed or self._made_otherwise(label, params)) and self._may_replace(label, values):
                    changes.append(label)
                    holds[label], homes[label] = digest_of(values), table
                elif changed:
                    continue
                lacking = None if table == "marks" else self.table(table).height - values.height
                kind = str(frame[label].dtype)
                lines.append(
                    (label, table, kind, values.height, lacking, changed, label.lower() in self._names)
                )
            if changes:
                tables[f"{KIND}_{table}"] = frame.select(*KEYS[table], *changes).sort(KEYS[table])
        if not lines:
            raise InputError(" ".join(["There is no label to add.", *self.notes]))
        if any(name.startswith(MARK) for name in holds):
            tables[PLACES] = places
        if holds:
            self._write(tables, holds, homes, params, self._following(read, holds))
        status = pl.when(~pl.col("changed")).then(pl.lit("unchanged")).when("known").then(pl.lit("replaced"))
        frame = pl.DataFrame(lines, SUMMARY | {"changed": pl.Boolean, "known": pl.Boolean}, orient="row")
        return frame.select(*SUMMARY, status=status.otherwise(pl.lit("added")))

    def renew(
        self, scores: pl.DataFrame, places: pl.DataFrame | None, rules: AnswerRules, params: dict[str, Any]
    ) -> None:
        """Save `scores` in place of the columns of `examples`, and `places` in place of the mark `answer`.

        What has not changed is left, with the results that read it.
        """
        held = self.added.digests
        names = [
            name
            for name in scores.columns[1:]
            if name == RESCORED
            or name in held
            or self._differs("examples", _filled(scores, "examples", name))
        ]
        holds = {name: digest_of(_filled(scores, "examples", name)) for name in names}
        holds[RESCORED] = digest_json([holds[RESCORED], rules.model_dump()])
        tables, homes = (
            {f"{KIND}_examples": scores.select("example_id", *names)},
            dict.fromkeys(names, "examples"),
        )
        if places is not None and not self.table("marks").filter(mark=ANSWER).select(places.columns).equals(
            places
        ):
            tables[PLACES], holds[MARK + ANSWER], homes[MARK + ANSWER] = places, digest_of(places), "marks"
        if any(held.get(name) != digest or name not in self.added.current for name, digest in holds.items()):
            self._write(tables, holds, homes, params, Inputs({self.run.name: self.run.id}), rules)

    def _named(self, table: str, frame: pl.DataFrame) -> pl.DataFrame:
        """Under the names that extraction would give. A copy of one of the run's own columns is no label."""
        columns = {name: frame[name] for name in frame.columns if name in KEYS[table]}
        for name in (name for name in frame.columns if name not in KEYS[table]):
            ours = name.lower() in RESERVED or self._is_computed(name.lower())
            if ours and self._is_copy(table, frame, name):
                continue
            kept = f"label_{name}" if ours or name.startswith((MARK, SITE)) else label_name(name)
            if kept != name:
                self.notes.append(f"The column {name!r} is kept as {kept}.")
            if kept.lower() in map(str.lower, columns):
                raise InputError(
                    f"Two columns would be called {kept}, since letter case does not tell them apart."
                )
            columns[self._names.get(kept.lower(), kept)] = frame[name]
        return pl.DataFrame(columns)

    def _is_computed(self, name: str) -> bool:
        generated = self.run.manifest.task.generation and name in GENERATED
        compared = self._against and name in PREFERENCE
        return bool(generated or compared) or name in self._own_tokens.columns

    def _is_copy(self, table: str, frame: pl.DataFrame, name: str) -> bool:
        """As in a table that began as the result of a query. Numbers may have been rounded on the way."""
        home = next((each for each in KEYS if name in self.columns(each)), None)
        if home is None or not set(KEYS[home]) <= set(frame.columns):
            return False
        own = frame.select(KEYS[home]).join(
            self.table(home), on=KEYS[home], how="left", maintain_order="left"
        )
        if own[name].dtype.is_float() and frame[name].dtype.is_numeric():
            return bool(own[name].is_close(frame[name], rel_tol=1e-3).all())
        ours, theirs = (each[name].cast(pl.String).str.strip_chars().fill_null("") for each in (own, frame))
        return ours.equals(theirs)

    def _marks(self, lines: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Their places, and their labels together with what other marks have under those names."""
        names = lines["mark"].unique(maintain_order=True)
        for name in names:
            if name is None or not name.replace("_", "a").isalnum() or name in OUR_MARKS:
                raise InputError(
                    f"A mark cannot be called {name!r}. Use letters, digits and _, but not {', '.join(OUR_MARKS)}."
                )
        lines = keyed(lines.sort("example_id", "position", maintain_order=True), "marks")
        labels = [name for name in lines.columns if name not in KEYS["marks"]]
        for table in ("examples", "tokens"):
            if taken := [name for name in labels if name in self.columns(table)]:
                raise InputError(
                    f"{taken[0]} is a label of the run's {table}. Give that of the marks another name."
                )
        others = keyed(self.table("marks"), "marks").filter(~pl.col("mark").is_in(names.implode()))
        others = others.select(name for name in lines.columns if name in others.columns)
        rows = lines.join(self.table("tokens"), on=KEYS["tokens"], how="left")["row_id"]
        if absent := rows.null_count():
            self.notes.append(
                f"The run was extracted at {', '.join(self.run.manifest.settings.at)}, and so has no activations at "
                f"{absent:,} of these {lines.height:,} places."
            )
        places = lines.select("example_id", "mark", "position")
        return places, pl.concat([others, lines], how="diagonal_relaxed")

    def _note_lost(self, mark: str, kept: list[str]) -> None:
        before = self.table("marks").filter(mark=mark)
        if lost := [name for name in before.columns if name not in kept and before[name].count()]:
            self.notes.append(f"The mark {mark} is replaced, and no longer has {', '.join(lost)}.")

    def _differs(self, table: str, values: pl.DataFrame) -> bool:
        label, now = values.columns[-1], keyed(self.table(table), table)
        return label not in now.columns or digest_of(_filled(now, table, label)) != digest_of(values)

    def _made_otherwise(self, name: str, params: dict[str, Any]) -> bool:
        """The same values from other SQL are saved again, since they now follow from something else."""
        holder = self.added.current.get(name)
        if not holder or holder.record.params == params:
            return False
        return any(each.get("sql") or each.get("mark") for each in (params, holder.record.params))

    def _following(self, read: Inputs, holds: dict[str, str]) -> Inputs:
        """What has to stay as it is for new labels to hold. Nothing that they replace or withdraw is part of that."""
        run, new = self.run.name, {name.lower(): digest for name, digest in holds.items()}
        gone = {name for name, digest in new.items() if self.added.digest(name) != digest}
        gone |= {ALL_LABELS, *[ALL_MARKS] * any(name.startswith(MARK) for name in gone)}
        currency = self.run.store.currency_of((), [self.run], skip_damaged=True)
        inputs = {
            name.lower(): currency.read_by(each).labels.get(run, {})
            for name, each in self.added.current.items()
        }
        while further := {name for name, own in inputs.items() if gone & own.keys()} - gone:
            gone |= further
        known = {*self._names, ALL_MARKS, NEXT_TOKEN}
        own = {
            name: new.get(name, digest)
            for name, digest in read.labels.get(run, {}).items()
            if (name in known or name.startswith(MARK)) and (name in new or name not in gone)
        }
        return replace(read, labels=read.labels | {run: own})

    def _may_replace(self, label: str, values: pl.DataFrame) -> bool:
        answer = self.run.manifest.task.options.get("answer_column", "answer")
        judged = {
            label_name(answer or ""): "`correct` and `answer_logprob`",
            self._against: "`preferred` and `against_logprob`",
        }
        if label in judged and label in self.run.own_table("examples").columns:
            self.notes.append(
                f"{label} is left as it is, since {judged[label]} were judged by it. Give the new "
                "values another name, or extract again."
            )
            return False
        if values.is_empty():
            self.notes.append(f"{label} has no value, so it is left out.")
        return not values.is_empty()

    def _write(
        self,
        tables: dict[str, Any],
        holds: dict[str, str],
        homes: dict[str, str],
        params: dict[str, Any],
        read: Inputs,
        rules: AnswerRules | None = None,
    ) -> None:
        run, damaged = self.run, self._damaged()
        earlier = [each.record for each in self.added.records if each.record.id not in damaged]
        replaces = [each.id for each in earlier if holds.keys() & each.summary["holds"].keys()]
        own = {*run.own_table("examples").columns, *self._own_tokens.columns, *run.own_table("marks").columns}
        own |= {MARK + name for name in run.own_table("marks")["mark"].unique()}
        name = analysis_id(KIND, VERSION, run.name, run.id, [holds, replaces])
        summary = {
            "holds": holds,
            "tables": homes,
            "in_place_of_own": [each for each in holds if each in own],
        }
        summary["replaces"] = replaces + [each for each in damaged if each != name]
        summary["number"] = 1 + max((each.summary["number"] for each in earlier), default=0)
        if rules:
            same = rules.departures() == (run.manifest.task.answers or AnswerRules()).departures()
            summary |= {
                "answers": rules.model_dump(),
                "joins": "" if same else digest_json(rules.departures()),
            }
        record = Analysis(
            id=name,
            kind=KIND,
            version=VERSION,
            run=run.name,
            run_id=run.id,
            params=params,
            summary=summary,
            notes=self.notes,
            labels={},
        )
        save_analysis(run.store.results, record, tables, {}, read)

    def _damaged(self) -> list[str]:
        whole = []
        for saved in self.added.records:
            with suppress(DamageError):
                saved.check()
                whole.append(saved)
        return [saved.record.id for saved in self.added.records if saved not in whole]


def _filled(frame: pl.DataFrame, table: str, label: str) -> pl.DataFrame:
    return frame.select(*KEYS[table], label).drop_nulls(label).sort(KEYS[table])
