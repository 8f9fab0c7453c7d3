"""Runs and results from before answers were tokens, and whether that can have made their numbers wrong.

Then a space went before most answers, a list counted as its likeliest item or as its JSON, `Kate's` was not `Kate`,
and thoughts were read as the answer. All that is told from a run's tables, with no model.
"""

import re
import shlex
from contextlib import suppress
from functools import cached_property

import polars as pl

from ..schemas.joining import is_doubtful
from ..schemas.kinds import TEXT
from ..schemas.manifest import Analysis
from ..schemas.tables import SCORED
from ..schemas.turns import THINK, THOUGHT_MARKERS, Turn
from ..system.errors import DamageError
from ..tasks.answers import ACCEPTED, AnswerStyle, answer_texts, is_list
from ..tasks.readers.records import MAX_RECORD
from ..tasks.registry import TASKS
from .disk.layout import TOKENIZER
from .disk.run_files import RunFiles
from .labels.added import JOINS, KIND, RESCORED, Added
from .unrecorded import mentioned

JOIN = "a space may have been put before its answers, or left out, wrongly"
LISTS = "a list of answers was not scored as a set"
THOUGHTS = "the model's thoughts were taken for its answer"
WORDS = "answers before a possessive or a change of script may have been judged wrong"
TOKENS = "tokens were spelled again from their text"
SPELLING = ("attribute", "patch", "ablate")
JUDGING = ("steer", "erase", "swap", "align", "evidence")
"""These kinds of result also read what the model says."""
AFTER_TAG = re.compile(r"\|>\w+\Z")
"""As in `<|start|>assistant`."""
CONTRADICTION = -7
"""Answers that greedy decoding gives do not have a median log-probability below this."""


class Outdated:
    def __init__(self, run: RunFiles, added: Added) -> None:
        self.run, self.added, self.task = run, added, run.manifest.task
        known = TASKS.get(self.task.name)
        self.answer = known and known.answer_label(self.task.options)

    @property
    def reason(self) -> str | None:
        """Why the run's `prediction`, `correct` and `answer_logprob` are not to be used."""
        return None if RESCORED in self.added.current else self._as_extracted

    def notes(self, store: object) -> list[str]:
        command = shlex.join(["midstream", "rescore", str(store), "--run", self.run.name])
        return [
            f"The answers of {self.run.name!r} are outdated: {self.reason}. Renew them with: {command}"
        ] * bool(self.reason)

    def of_result(self, record: Analysis) -> str | None:
        return record.leaks or self._of_answers(record)

    def _of_answers(self, record: Analysis) -> str | None:
        if record.kind == KIND or self.task.answers or self.run.manifest.kind != TEXT:
            return None
        if self.reason and (mentioned(record.params, SCORED) or record.kind in ("align", "evidence")):
            return f"it rests on the run's answers, and {self.reason}"
        if record.answers_as_tokens or record.kind not in (*SPELLING, *JUDGING, "lens"):
            return None
        with suppress(DamageError):
            return self._of_its_own_answers(record)
        return None

    def _of_its_own_answers(self, record: Analysis) -> str | None:
        params, kind = record.params, record.kind
        names = ["against", "answer", "counterfactual"] + ["target"] * (kind in ("attribute", "lens", "swap"))
        labels = [str(params[name]) for name in names if params.get(name)]
        of_tokens = {"next_token", "token", *self.added.labels_of("tokens"), *self.added.labels_of("marks")}
        if "next_token" in labels or (kind == "attribute" and of_tokens & set(labels)):
            return TOKENS
        if kind not in ("attribute", "lens") and not params.get("answer"):
            labels.append(self.answer or "prediction")
        if any(map(self._has_lists, labels)):
            return LISTS
        if kind == "lens":
            return None
        watched = [str(params["watch"])] if params.get("watch") else []
        if self.added.digest(JOINS) or self._joins_in_doubt(labels, watched):
            return JOIN
        if kind in JUDGING:
            return self._as_extracted or (WORDS if self._could_run_on() else None)
        return self._as_extracted if self._as_extracted in (JOIN, THOUGHTS) else None

    def _could_run_on(self) -> bool:
        """Whether an edited model may have put `'s` or Chinese after an answer. Its words were not all kept."""
        answers = self._column(self.answer or "prediction").cast(pl.String)
        names = answers.str.contains(r"^\p{Lu}") & ~answers.str.contains("(?i)^(yes|no|true|false|.)$")
        wide = self._lines["prompt"].str.contains(r"[\p{Han}\p{Hangul}\p{Hiragana}]")
        return not self.task.options.get("choices") and bool(names.any() or wide.any())

    @cached_property
    def _as_extracted(self) -> str | None:
        manifest, task, answer = self.run.manifest, self.task, self.answer or ""
        scores = answer or task.generation or task.options.get("choices") or task.options.get("chat")
        if task.answers or not (
            scores and manifest.complete and manifest.settings.predict and manifest.kind == TEXT
        ):
            return None
        with suppress(DamageError):
            if self._has_thoughts():
                return THOUGHTS
            if not task.generation:
                if (
                    self._joins_in_doubt([answer], task.options.get("choices") or [])
                    or self._contradicts_itself()
                ):
                    return JOIN
                if self._has_lists(answer):
                    return LISTS
            return WORDS if self._is_misjudged() else None
        return None

    @cached_property
    def _lines(self) -> pl.DataFrame:
        """With added labels, but with the scores of extraction."""
        own = pl.read_parquet(self.run.read("tables/examples.parquet"))
        return self.added.apply("examples", own, skip_damaged=True).with_columns(own.select(SCORED))

    def _column(self, label: str) -> pl.Series:
        return self._lines.get_column(label, default=pl.repeat(None, self._lines.height, eager=True))

    def _has_lists(self, label: str) -> bool:
        if label == self.answer:
            return any(len(answer_texts(each, True)) > 1 for each in self._column(label + ACCEPTED).unique())
        sets = AnswerStyle(self._column(self.answer or ""), False, ()).lists
        return sets and any(map(is_list, self._column(label).unique()))

    def _joins_in_doubt(self, labels: list[str], texts: list[str]) -> bool:
        ends = self._lines["prompt"].str.tail(16)
        pairs = {(end, text) for end in ends.unique() for text in texts}
        for label in labels:
            starts = self._column(label).cast(pl.String).str.strip_chars().str.head(1)
            pairs |= set(pl.DataFrame({"end": ends, "start": starts}).drop_nulls().unique().rows())
        return any(is_doubtful(end, text) or AFTER_TAG.search(end) for end, text in pairs)

    def _contradicts_itself(self) -> bool:
        said = self._lines.filter(pl.col("prediction") == self._column(self.answer or "").cast(pl.String))
        lowest = said.select(pl.median("answer_logprob") < CONTRADICTION).item()
        return bool(lowest) and not self.task.options.get("choices")

    def _has_thoughts(self) -> bool:
        lines, starts = self._lines, [start for start, _ in THOUGHT_MARKERS]
        reach = 24 if self.task.options.get("chat") else MAX_RECORD  # a user's turn may mention a marker
        ends = lines["prompt"].filter(lines["prompt"].str.contains_any(starts)).str.tail(reach)
        if any(map(Turn().is_thinking, ends)):
            return True
        if self.task.generation:
            return bool(lines["continuation"].str.contains_any([*starts, THINK[1]]).any())
        if (
            not self.task.options.get("chat")
            or lines["prompt"].str.strip_chars_end().str.ends_with(THINK[1]).all()
        ):
            return False
        if self.task.options.get("choices"):
            return f'"{THINK[0]}"'.encode() in self.run.read(TOKENIZER)
        return bool(lines["prediction"].is_in([each[0] for each in starts]).any())

    def _is_misjudged(self) -> bool:
        right = self._column(self.answer or "").cast(pl.String)
        lines = (
            self._lines.select("prediction", "correct", right=right)
            .filter(~pl.col("correct"))
            .drop_nulls()
            .unique()
        )
        if self.task.options.get("choices") or self.task.name not in TASKS:
            return False
        judge = TASKS[self.task.name].judge
        return any(
            (verdict := judge(answer, said, True)) and verdict.correct for said, _, answer in lines.rows()
        )
