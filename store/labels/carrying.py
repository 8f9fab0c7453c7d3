"""Giving a run the labels and marks that were added to the one that it replaces."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import polars as pl

from ...catalog.parsing import is_query, parse
from ...schemas.manifest import Manifest
from ...schemas.tables import PREFERENCE, RESERVED, RUN_TABLES
from ...system.atomic import remove
from ...system.errors import InputError, MidstreamError
from ...system.inputs import Inputs
from ...system.terminal import caution, hushed, say
from ..catalog import Catalog
from ..disk.folder import Folder
from ..disk.layout import locked, run_folder, run_manifests
from ..disk.results import Saved
from ..run_sql import Access
from .added import KEYS, KIND, MARK, PLACES, RESCORED, Added, keyed, shown
from .descriptions import describe
from .own_text import OwnText
from .saving import GENERATED, Additions, Saver
from .sources import additions_of
from .tables import LabelledRun


@contextmanager
def carrying_labels(root: Folder, manifest: Manifest) -> Iterator[None]:
    """Around the step that makes a run complete, so that it is never seen without them, and none is added meanwhile."""
    found = run_manifests(root, manifest.name)
    earlier = [each for each in found.values() if each and each.complete]
    if not earlier or earlier[-1].id not in manifest.replaces:
        yield
        return
    store = Catalog(root, root, str(root.root))
    old, new = (
        LabelledRun(store, run_folder(root, each.name, each.id), each) for each in (earlier[-1], manifest)
    )
    with locked(root, "label"):
        with hushed():
            carrier = Carrier(old, new)
            while not carrier.replay():
                pass
            carrier.describe()
        yield
    carrier.report()


class Carrier:
    """It does each `label` again, in order. SQL and rules for marks are run on the new run, and the rest is copied."""

    def __init__(self, old: LabelledRun, new: LabelledRun) -> None:
        self.old, self.new, self.store = old, new, old.store
        self.currency = self.store.currency_of((), [old], skip_damaged=True)
        added = self.currency.added(old.name)  # the new run has its own scores
        own = [each for each in added.records if RESCORED not in each.record.summary["holds"]]
        self.added = Added([each for each in own if not each.record.summary.get("site")], added.stale)
        self.sites = added.sites
        """They may have been made from the old activations, so none is carried."""
        self.left = dict.fromkeys(self.added.rivals, "It was set in two ways.")
        """Why, for each that is not carried."""
        self.partly: dict[str, tuple[int, Saved]] = {}
        """For a copied one, how many of its examples are gone or changed, and what it was copied from."""

    def replay(self) -> bool:
        """False if one more has to be left. Its earlier values must not come back, so then all starts again."""
        for saved in self.store.added_to(self.new, skip_damaged=True).records:
            remove(saved.folder.path())
        for saved in self.added.records:
            if not (names := [name for name in saved.record.summary["holds"] if name not in self.left]):
                continue
            try:
                if newer := [name for name in names if self._is_newer(name)]:
                    self.left |= dict.fromkeys(newer, "The new run has its own.")
                    return False
                self._redo(saved, names)
                if self.left.keys() & names:
                    return False
            except MidstreamError as error:
                self.left |= dict.fromkeys(names, f"{error} Its values are still in {saved.folder.path()}.")
                return False
        return True

    @property
    def _same_examples(self) -> bool:
        return self.old.manifest.settings.examples == self.new.manifest.settings.examples

    def describe(self) -> None:
        """A description may not be true of other examples."""
        if self.added.description and self._same_examples:
            describe(self.new, self.added.description)

    def report(self) -> None:
        if self.added.description and not self._same_examples:
            caution(
                f"The examples have changed, so the old description is not kept: {self.added.description!r}"
            )
        if kept := [name.removeprefix(MARK) for name in self.added.current if name not in self.left]:
            say(f"Carried over from the run that this replaces: {', '.join(kept)}.")
        for name, (count, saved) in self.partly.items():
            if count and name not in self.left:
                caution(
                    f"{count:,} examples that had {shown(name)} are gone or changed, so it is carried for the others. "
                    f"All its values are still in {saved.folder.path()}."
                )
        for name, reason in self.left.items():
            caution(f"The new run lacks {shown(name)} that `label` added. {reason}")
        for name, saved in self.sites.items():
            caution(
                f"The new run lacks the added site {name}. Add it again; its values are still in {saved.folder.path()}."
            )

    def _redo(self, saved: Saved, names: list[str]) -> None:
        params, saver, read = saved.record.params, Saver(self.new, [], Access.OWN_TABLES), Inputs()
        sql, additions = str(params.get("sql") or ""), None
        if params.get("mark") or (sql and (not is_query(sql) or parse(sql).tables)):
            (additions, read), (again, _) = (additions_of(each, params) for each in (saver, saver))
            differing = _differing(additions, again, names)
            drawn = names if "example_id" in differing else [name for name in differing if name in names]
            if drawn and not self._same_inputs(saved, read):
                self.left |= dict.fromkeys(drawn, "It is a random draw, by SQL that reads what has changed.")
                return
            additions = None if drawn else additions  # a random split stays as it fell
        self.partly |= dict.fromkeys(names, (0, saved))
        saver.save(self._without_left(additions or self._copy(saved, names)), params, read)

    def _without_left(self, additions: Additions) -> Additions:
        labels = {table: each.drop(self.left, strict=False) for table, each in additions.labels.items()}
        if additions.marks is None:
            return Additions(labels)
        marks = additions.marks.filter(~(MARK + pl.col("mark")).is_in(list(self.left)))
        return Additions(labels, marks.drop(self.left, strict=False) if marks.height else None)

    def _copy(self, saved: Saved, names: list[str]) -> Additions:
        tables = {name: saved.table(name).drop("run", "analysis_id") for name in saved.table_names}
        if PLACES in tables:
            places, labels = keyed(tables.pop(PLACES), "marks"), tables.pop(f"{KIND}_marks", None)
            places = places if labels is None else places.join(labels, on=KEYS["marks"], how="left")
            tables[PLACES] = places.drop("_nth")
        moved, lost = {}, 0
        for name, lines in tables.items():
            ids = self._same_text if name == f"{KIND}_examples" else self._same_tokens
            own = lines.join(ids, on="example_id", maintain_order="left")
            if own.is_empty():
                what = "text" if ids is self._same_text else "tokens"
                raise InputError(f"None of its examples is in the new run with the same {what}.")
            lost = max(lost, lines["example_id"].n_unique() - own["example_id"].n_unique())
            moved[name.removeprefix(f"{KIND}_")] = own.with_columns(example_id="_new").drop("_new")
        self.partly |= dict.fromkeys(names, (lost, saved))
        return Additions({name: moved[name] for name in RUN_TABLES if name in moved}, moved.get("places"))

    def _is_newer(self, name: str) -> bool:
        """Whether the new run was extracted with a label or mark of that name that the old one was not."""
        if name.startswith(MARK):
            was, now = (
                name.removeprefix(MARK) in run.own_table("marks")["mark"] for run in (self.old, self.new)
            )
            return now and not was
        if all(name in run.own_columns("examples") for run in (self.old, self.new)):
            return not self._agree(self._same_text, [name]).all()
        was, now = (name.lower() in map(str.lower, run.own_columns()) for run in (self.old, self.new))
        return now and not was

    def _same_inputs(self, saved: Saved, read: Inputs) -> bool:
        now, then = (
            read.labels.get(self.new.name, {}),
            self.currency.read_by(saved).labels.get(self.old.name, {}),
        )
        own = [name for name in self.old.own_columns("examples") if name.lower() in now]
        if not set(own) <= set(self.new.own_columns("examples")):
            return False
        return (
            all(then.get(name, "") == digest for name, digest in now.items())
            and self._agree(self._same_text, own).all()
        )

    def _agree(self, pairs: pl.DataFrame, columns: list[str]) -> pl.Series:
        """For each pair of examples, whether the two runs were extracted with the same values in these."""
        same = pl.repeat(True, pairs.height, eager=True)
        for name in columns:
            was, now = (
                pairs[key].replace_strict(
                    lines["example_id"], lines[name].cast(pl.String), return_dtype=pl.String
                )
                for key, lines in (
                    ("example_id", self.old.own_table("examples")),
                    ("_new", self.new.own_table("examples")),
                )
            )
            same &= was.eq_missing(now)
        return same

    @cached_property
    def _same_text(self) -> pl.DataFrame:
        """`example_id` and `_new`. A text that several have tells nothing, unless they kept their ids and labels."""
        old, new = map(_texts if self.old.kind.has_tokenizer else _tokens, (self.old, self.new))
        alone, others = (each.filter(pl.col("text").is_unique()) for each in (old, new))
        pairs = alone.join(others.rename({"example_id": "_new"}), on="text").drop("text")
        both = old.join(new, on="example_id")
        kept = both.filter(pl.col("text") == pl.col("text_right")).select("example_id", _new="example_id")
        moved = both.filter(
            pl.col("text") != pl.col("text_right"), pl.col("text_right").is_in(old["text"].implode())
        )
        own = set(self.old.own_columns("examples")) & set(self.new.own_columns("examples")) - {
            *RESERVED,
            *GENERATED,
            *PREFERENCE,
        }
        return (
            pairs if moved.height else pl.concat([pairs, kept.filter(self._agree(kept, list(own)))]).unique()
        )

    @cached_property
    def _same_tokens(self) -> pl.DataFrame:
        both = self._same_text.join(_tokens(self.old), on="example_id")
        return both.join(_tokens(self.new).rename({"example_id": "_new"}), on=["_new", "text"]).drop("text")


def _differing(one: Additions, other: Additions, names: list[str]) -> list[str]:
    """The labels that two evaluations give differently; or all, if their marks differ."""
    if one.marks is not None and other.marks is not None:
        return [] if one.marks.sort(pl.all()).equals(other.marks.sort(pl.all())) else names
    pairs = [
        (each.sort(KEYS[table]), other.labels[table].sort(KEYS[table])) for table, each in one.labels.items()
    ]
    return [name for first, second in pairs for name in first.columns if not first[name].equals(second[name])]


def _texts(run: LabelledRun) -> pl.DataFrame:
    """Without what a chat template puts around them, or trims from them."""
    lines, own = run.own_table("examples"), OwnText(run.manifest)
    reply = pl.col("continuation") if run.manifest.task.generation else pl.lit("")
    asked = own.of_column(pl.col("prompt").str.strip_suffix(reply))
    return lines.select("example_id", text=pl.concat_str(asked.str.strip_chars(), reply, separator="\0"))


def _tokens(run: LabelledRun) -> pl.DataFrame:
    token = pl.col("token" if run.kind.has_tokenizer else "input").cast(pl.String)
    return run.own_table("tokens").group_by("example_id").agg(text=token.str.join("\0"))
