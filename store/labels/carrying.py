"""Giving a run the labels and marks that were added to the one that it replaces."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import polars as pl

from ...catalog.parsing import is_query, parse
from ...schemas.manifest import Manifest
from ...schemas.tables import RUN_TABLES
from ...system.atomic import remove
from ...system.errors import InputError, MidstreamError
from ...system.inputs import Inputs
from ...system.terminal import caution, hushed, say
from ..catalog import Catalog
from ..disk.folder import Folder
from ..disk.layout import locked, run_folder, run_manifests
from ..disk.results import Saved
from ..run_sql import Access
from .added import KEYS, KIND, MARK, PLACES, keyed, shown
from .own_text import OwnText
from .saving import Additions, Saver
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
        yield
    carrier.report()


class Carrier:
    """It does each `label` again, in order. SQL and rules for marks are run on the new run, and the rest is copied."""

    def __init__(self, old: LabelledRun, new: LabelledRun) -> None:
        self.old, self.new, self.store = old, new, old.store
        self.added = self.store.added_to(old, skip_damaged=True)
        self.left = dict.fromkeys(self.added.rivals, "It was set in two ways.")
        """Why, for each that is not carried."""
        self.partly: dict[str, int] = {}
        """For a copied one, how many of its examples are gone or changed."""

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
            except MidstreamError as error:
                self.left |= dict.fromkeys(names, f"{error} Its values are still in {saved.folder.path()}.")
                return False
        return True

    def report(self) -> None:
        if kept := [name.removeprefix(MARK) for name in self.added.current if name not in self.left]:
            say(f"Carried over from the run that this replaces: {', '.join(kept)}.")
        for name, count in self.partly.items():
            if count and name not in self.left:
                caution(
                    f"{count:,} examples that had {shown(name)} are gone or changed, so it is carried for the others."
                )
        for name, reason in self.left.items():
            caution(f"The new run lacks {shown(name)} that `label` added. {reason}")

    def _redo(self, saved: Saved, names: list[str]) -> None:
        params, saver, read = saved.record.params, Saver(self.new, [], Access.OWN_TABLES), Inputs()
        sql, additions = str(params.get("sql") or ""), None
        if params.get("mark") or (sql and (not is_query(sql) or parse(sql).tables)):
            (additions, read), (again, _) = (additions_of(each, params) for each in (saver, saver))
            additions = additions if _same(additions, again) else None  # a random split stays as it fell
        self.partly |= dict.fromkeys(names, 0)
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
        self.partly |= dict.fromkeys(names, lost)
        return Additions({name: moved[name] for name in RUN_TABLES if name in moved}, moved.get("places"))

    def _is_newer(self, name: str) -> bool:
        """Whether the new run was extracted with a label or mark of that name that the old one was not."""
        if name.startswith(MARK):
            was, now = (
                name.removeprefix(MARK) in run.own_table("marks")["mark"] for run in (self.old, self.new)
            )
            return now and not was
        was, now = (run.own_table("examples") for run in (self.old, self.new))
        if name in was.columns and name in now.columns:
            both = self._same_text.join(was.select("example_id", _was=name), on="example_id")
            both = both.join(now.select(_new="example_id", _now=name), on="_new")
            return not both["_was"].equals(both["_now"])
        was, now = (name.lower() in map(str.lower, run.own_columns()) for run in (self.old, self.new))
        return now and not was

    @cached_property
    def _same_text(self) -> pl.DataFrame:
        """`example_id` and `_new`, for the examples that keep their id and text, or whose text is theirs alone."""
        if not self.old.kind.has_tokenizer:
            return _paired(_tokens(self.old), _tokens(self.new))
        return _paired(_texts(self.old), _texts(self.new))

    @cached_property
    def _same_tokens(self) -> pl.DataFrame:
        both = self._same_text.join(_tokens(self.old), on="example_id")
        return both.join(_tokens(self.new).rename({"example_id": "_new"}), on=["_new", "text"]).drop("text")


def _same(one: Additions, other: Additions) -> bool:
    frames = ([*each.labels.values(), *[each.marks] * (each.marks is not None)] for each in (one, other))
    pairs = zip(*frames, strict=True)
    return all(
        a is not None and b is not None and a.sort(a.columns).equals(b.sort(b.columns)) for a, b in pairs
    )


def _texts(run: LabelledRun) -> pl.DataFrame:
    """Without what a chat template puts around them."""
    lines, own = run.own_table("examples"), OwnText(run.manifest)
    reply = pl.col("continuation") if run.manifest.task.generation else pl.lit("")
    asked = pl.col("prompt").str.strip_suffix(reply).str.strip_prefix(own.before).str.strip_suffix(own.after)
    return lines.select("example_id", text=pl.concat_str(asked, reply, separator="\0"))


def _tokens(run: LabelledRun) -> pl.DataFrame:
    token = pl.col("token" if run.kind.has_tokenizer else "input").cast(pl.String)
    return run.own_table("tokens").group_by("example_id").agg(text=token.str.join("\0"))


def _paired(old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    in_place = old.join(new, on=["example_id", "text"]).select("example_id", _new="example_id")
    old, new = (each.filter(pl.col("text").is_unique()) for each in (old, new))
    moved = old.join(new.rename({"example_id": "_new"}), on="text").drop("text")
    return pl.concat([in_place, moved]).unique()
