"""A saved analysis as users see it, and the rule that asking again returns it."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import polars as pl

from ...schemas.findings import Finding
from ...schemas.manifest import Analysis
from ...schemas.options import Options
from ...schemas.sites import Site
from ...store.disk.results import Saved, analysis_id, save_analysis, writing_results
from ...store.labels.added import ALL_MARKS, among_all
from ...store.labels.tables import digest_of
from ...store.outdated import Outdated
from ...store.runs import Run
from ...system.arguments import for_caller
from ...system.atomic import digest
from ...system.errors import DamageError, InputError, require_choice
from ...system.inputs import branch, is_step, read_so_far
from ...system.terminal import caution, cautions, screen_width, wrapped
from .overview import Overview
from .showing import as_html, as_text
from .sources import find_saved, take_up, use

if TYPE_CHECKING:
    import altair as alt


@dataclass
class Computed:
    """What an analysis computes. A table is in the catalog if its name starts with the analysis's kind and `_`."""

    tables: dict[str, pl.DataFrame]
    summary: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)


def fingerprint(frame: pl.DataFrame, *columns: str) -> str:
    """What a filter chose."""
    return digest(frame.select(columns).write_ndjson().encode())


def _still_holds(saved: Saved, run: Run) -> bool:
    """Not if anything that it read has changed, or if the model or some layers were missing and may be back."""
    record = saved.record
    held = record.summary.get("layers_held", run.layers)
    whole = not record.summary.get("provisional") and set(run.layers) <= set(held)
    sound = record.answers_as_tokens or not Outdated(run, run.additions).of_result(record)
    return (
        whole
        and sound
        and not record.leaks
        and not run.store.currency_of([record.id], [run]).why_stale(saved)
    )


def _as_first_asked(
    kind: type["Result"], run: Run, params: dict[str, Any], rest: list[Any]
) -> tuple[str, dict[str, Any]]:
    """A question's id and parameters. One that was answered before some of its options existed keeps those it had."""

    def named(asked: dict[str, Any]) -> str:
        return analysis_id(kind.kind, kind.version, run.name, run.id, [asked, *rest])

    if named(params) not in run.store.analysis_folders():
        for record in (each.record for each in run.store.saved(f"{kind.kind}-", skip_damaged=True)):
            if record.asks(params) and record.id == named(record.params):
                return record.id, record.params
    return named(params), params


def added_digests(run: Run) -> dict[str, str]:
    """Of the added and derived labels that the work at hand has read so far."""
    read = read_so_far().labels
    own = read.get(run.labels_of.name, {})
    found = {
        name: digest
        for name, digest in run.additions.digests.items()
        if own.get(name.lower()) or own.get(among_all(name) or "")
    }
    found |= {
        f"{other}/{name}": digest
        for other in read
        for name, digest in read[other].items()
        if digest and other != run.labels_of.name
    }
    return found | {name: digest_of(each.values.to_frame()) for name, each in run.derived.items()}


class Result:
    """One analysis, of one run or of several compared. All of it comes from what was saved.

    A subclass that names a `kind` is all that the report needs in order to show that kind.
    docs/reference/extending.md has two.
    """

    kinds: ClassVar[dict[str, type["Result"]]] = {}
    """Each kind that has been imported, with its class."""

    kind: ClassVar[str]
    version: ClassVar[int] = 1
    """Raised whenever the method changes, so that an older result is not served for the new."""
    title: ClassVar[str] = ""
    caption: ClassVar[str] = ""
    """How to read the chart."""
    order: ClassVar[int] = 100
    """Where the kind comes in the report."""
    about: ClassVar[str | None] = None
    """The parameter that names the label which it studies."""
    marks_option: ClassVar[str | None] = None
    """The parameter without which it takes all of the run's marks."""
    shown: ClassVar[tuple[str, ...]] = ()
    """The tables to show, of those that exist; by default all. The first is `table`."""
    shown_when_null: ClassVar[tuple[str, ...]] = ()
    """Columns that say something even when they are all null."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            Result.kinds[cls.kind] = cls

    misread: str | None = None
    """Why the answers or samples that it rests on may be wrong."""

    def __init__(self, saved: Sequence[Saved]) -> None:
        self.saved = list(saved)
        record = self.saved[0].record
        self.id, self.params, self.summary = record.id, record.params, record.summary
        self.notes = list(dict.fromkeys(note for each in self.saved for note in each.record.notes))

    @classmethod
    def of(
        cls, run: Run, options: Options, compute: Callable[[], Computed], reads: Sequence[Site] = ()
    ) -> Self:
        """`obtain`, for an analysis whose options decide all that it does."""
        sites = [Site(*each) for each in reads]
        return cls.obtain(run, options.saved(), None, compute, options.recompute, sites).announce()

    @classmethod
    def obtain(
        cls,
        run: Run,
        params: dict[str, Any],
        chosen: Any,
        compute: Callable[[], Computed],
        recompute: bool,
        reads: Sequence[Site] = (),
    ) -> Self:
        """The saved result for these parameters and `chosen` samples, computed first if need be.

        `reads` are the stored sites that it rests on, whose cautions become its notes.
        """
        with branch():
            saved = cls._obtain(run, params, chosen, compute, recompute, reads)
        if is_step():  # of another analysis, which has now read it
            take_up(run, saved)
        result = cls([saved]).judged_by(Outdated(run, run.additions))
        result.notes += [each for each in run.cautions(reads) if each not in result.notes]
        return result

    @classmethod
    def _obtain(
        cls,
        run: Run,
        params: dict[str, Any],
        chosen: Any,
        compute: Callable[[], Computed],
        recompute: bool,
        reads: Sequence[Site],
    ) -> Saved:
        store = run.store
        run.require_unruined(reads)
        run.look_for(*[ALL_MARKS] * bool(cls.marks_option and not params.get(cls.marks_option)))
        added, paths = added_digests(run), read_so_far().paths
        name, params = _as_first_asked(cls, run, params, [chosen, *filter(None, [added])])
        if not recompute and (root := store.analysis_folders().get(name)):
            with suppress(DamageError):
                saved = Saved.open(root, name)
                saved.check()
                if _still_holds(saved, run) and paths.items() <= saved.local_paths().items():
                    return saved
        with writing_results(store.results):  # find out now, and not after the long work
            if not os.access(store.results.path("analyses"), os.W_OK):
                raise PermissionError(13, "Permission denied")
        found = compute()
        if not cls.__module__.startswith("midstream."):  # a user's code can read any label or mark unseen
            run.look_for(*run.examples.columns, *run.additions.digests)
        read = read_so_far()
        if len(run.layers) < len(run.manifest.settings.layers):
            found.summary["layers_held"] = run.layers
        else:
            found.summary.pop("layers_held", None)
        own = read.labels.get(run.labels_of.name, {})
        record = Analysis(
            id=name,
            kind=cls.kind,
            version=cls.version,
            run=run.name,
            run_id=run.id,
            params=params,
            summary=found.summary,
            notes=list(dict.fromkeys([*found.notes, *read.notes, *run.cautions(reads)])),
            model=run.manifest.model_id,
            answers_as_tokens=True,
            leaves_out_fitted=True,
            labels={name: digest for name, digest in run.additions.digests.items() if name.lower() in own},
            labels_of=None if run.labels_of.name == run.name else run.labels_of.name,
        )
        saved = save_analysis(
            store.results, record, found.tables, found.arrays, read, lambda own: cls([own]).conclude()
        )
        store.refresh_catalog()
        return saved

    @classmethod
    def find(cls, run: Run, wanted: "Result | str") -> Self:
        """A result of this kind, given itself or its `analysis_id` in the run's store."""
        if isinstance(wanted, Result):
            if not isinstance(wanted, cls) or len(wanted.saved) > 1:
                raise InputError(f"This needs the result of {cls.kind} on one run.")
            return wanted
        found = cls([find_saved(run.store, cls.kind, cls.kind, wanted)])
        return (
            found.judged_by(Outdated(run, run.additions)) if found.saved[0].record.run == run.name else found
        )

    @classmethod
    def to_apply(cls, run: Run, wanted: "Result | str", other_model: bool) -> Self:
        """The same, for one whose vectors are to be applied to the run."""
        found = cls.find(run, wanted)
        use(run, found.saved[0], other_model)
        return found

    @property
    def tables(self) -> list[str]:
        """The names of the catalog's tables that this result has lines in."""
        return self.saved[0].table_names

    def __getitem__(self, table: str) -> pl.DataFrame:
        require_choice("table", table, self.tables)
        return pl.concat([each.table(table) for each in self.saved], how="diagonal_relaxed")

    @cached_property
    def table(self) -> pl.DataFrame:
        return self[next(name for name in self.shown or self.tables if name in self.tables)]

    def judged_by(self, outdated: Outdated) -> Self:
        self.misread = outdated.of_result(self.saved[0].record)
        self.notes += [f"This result is outdated: {self.misread}."] * bool(self.misread)
        return self

    @property
    def outdated(self) -> bool:
        """Whether an earlier version of its method made it, or of the run's answers."""
        return bool(self.misread) or any(each.record.version < self.version for each in self.saved)

    @property
    def function_name(self) -> str:
        """The public function that, given `params`, repeats it."""
        return self.kind

    def conclude(self) -> Finding | None:
        """Decide from the tables what was found. What it gives as the result is saved is its row of `findings`."""
        return None

    @cached_property
    def finding(self) -> Finding | None:
        """In today's words, unless an earlier version of the method made its tables."""
        kept = self.saved[0].record.finding if len(self.saved) == 1 else None
        return (self.conclude() if self._of_this_version else None) or kept

    @property
    def _of_this_version(self) -> bool:
        return all(each.record.version == self.version for each in self.saved)

    def sentence(self) -> str | None:
        return self.finding and self.finding.sentence

    def chart(self) -> "alt.TopLevelMixin":
        raise InputError(f"{self.id} has no chart.")

    @property
    def has_chart(self) -> bool:
        return type(self).chart is not Result.chart

    def lead_chart(self) -> "alt.TopLevelMixin":
        """The part of the chart that shows its finding."""
        return self.chart()

    def save_chart(self, path: str | os.PathLike[str]) -> None:
        """Write the chart as .html (which works offline), .svg, .png or .pdf."""
        from .drawing import save_chart

        save_chart(self.chart(), path)

    def displays(self) -> list[pl.DataFrame]:
        """The tables for a person to read: without keys that every line shares, or empty columns."""
        frames = [self[name].drop("analysis_id") for name in self.shown or self.tables if name in self.tables]
        return [
            frame.select(
                column
                for column in frame.get_columns()
                if (column.null_count() < len(column) or column.name in self.shown_when_null)
                and (column.name != "run" or len(self.saved) > 1)
            )
            for frame in frames
        ]

    def overview(self) -> Overview:
        """The rows of its chart, with the few columns that matter."""
        return Overview("", self.displays()[0], form=".3g")

    def details(self) -> list[pl.DataFrame]:
        """The tables that the report has after the overview, for a reader who has not got the manual."""
        return self.displays()[1:] if type(self).overview is Result.overview else self.displays()

    def counts(self) -> str | None:
        """Which of the run's examples the finding rests on, if that needs saying."""
        return None

    @property
    def caveats(self) -> list[str]:
        """Its finding's, its scope, and its notes."""
        scope = (where := self.params.get("where")) and f"This is for the samples where `{where}`."
        return [*filter(None, [self.finding and self.finding.caveat, scope]), *self.notes]

    def highlighted(self) -> Any:
        """Any text to show in colour on a terminal, as the library `rich` takes it."""
        return None

    def announce(self) -> Self:
        """A result's cautions reach the user whether or not it was computed just now."""
        for text in self.notes:
            caution(text)
        return self

    def __repr__(self) -> str:
        width, after = screen_width(), [*(f"Note: {for_caller(each)}" for each in self.caveats), self._more]
        return "\n".join(
            [
                as_text(self._brief, self._overview, after, width),
                "",
                *(wrapped(each, width) for each in after),
            ]
        )

    def _repr_html_(self) -> str:
        from .drawing import render

        cautions.take(self.notes)
        chart = render(self.lead_chart(), "svg").decode() if self.has_chart and self._of_this_version else ""
        return as_html(self._brief, chart, self._overview, list(map(for_caller, self.caveats)), self._more)

    @property
    def _overview(self) -> Overview:
        """Another version's tables may not be as its kind now expects."""
        return (
            self.overview() if self._of_this_version else Overview("", Result.displays(self)[0], form=".3g")
        )

    @property
    def _brief(self) -> str:
        return for_caller(self.finding.brief) if self.finding else ""

    @property
    def _more(self) -> str:
        return f"Saved as {self.id}. `.sentence()` has the statistics, `.table` every row, and `.chart()` all panels."
