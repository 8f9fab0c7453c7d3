"""Which tokens of a new text stand for it: those that its probe was trained on."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...analyze.probes.result import ProbeResult
from ...schemas.sampling import GENERATED_MARKS, Sampling
from ...schemas.sites import parse_names
from ...schemas.vocabulary import pieces_at, spell_out
from ...store.runs import Run
from ..common.new_prompts import Text

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor


class Reading(NamedTuple):
    marks: list[str]
    over: str
    """The part of a text that a mean is over."""
    pool: str | None = None
    first: int | None = None
    """Where a pool starts, if it is of all the tokens from there on."""

    @property
    def words(self) -> str:
        names = ", ".join(self.marks)
        if self.pool:
            some = {None: "some of a text's tokens", 0: "the text"}.get(
                self.first, f"the text from position {self.first}"
            )
            return f"by {self.pool} pooling over {some}"
        known = {"mean": f"on the mean over the {self.over}", "last": "at the prompt's last token"}
        return "on each token" if names == "all" else known.get(names, f"at {names}")

    def positions(self, text: Text) -> slice | list[int]:
        """None are left if the text lacks the part or the mark, or if no one mark stands for it."""
        if self.pool:
            return [] if self.first is None else slice(self.first, None)
        if self.marks == ["mean"]:
            return text.spans.get(self.over, [])
        return text.marks.get(self.marks[0], []) if len(self.marks) == 1 else []


def reading_of(run: Run, probe: ProbeResult, pool: str | None) -> Reading:
    """By the probe's own run, if the store has it."""
    record = probe.saved[0].record
    own = run.store.run_files(record.run) if record.run in run.store.runs else None
    options = (own if own and own.id == record.run_id else run).manifest.options
    over = options.get("mean_over") or ("reply" if options.get("generate") else "prompt")
    return Reading(
        parse_names(probe.params["at"]),
        over,
        pool,
        probe.summary["reading"]["first_position"] if pool else None,
    )


def continued(editor: "Editor", texts: list[Text], sampling: Sampling) -> list[Text]:
    """Each with what the model writes next, as its reply."""
    from ...extract.engine.generation import Request
    from ..common.writing import write

    prompts, turn, found = [each.tokens for each in texts], editor.speller.rules.turn, []
    requests = [Request(own, seed) for own, (seed,) in zip(prompts, sampling.seeds(prompts), strict=True)]
    for text, new in zip(texts, write(editor, requests, sampling, None), strict=True):
        tokenizer, start = editor.run.tokenizer, len(text.tokens)
        pieces = spell_out(tokenizer, new.tokens[:-1] if new.stopped == "end" else new.tokens)
        parts = turn.parts(new.text, turn.is_thinking("".join(spell_out(tokenizer, text.tokens.tolist()))))
        places = {name: pieces_at(pieces, span) for name, span in parts._asdict().items() if span}
        places["reply"] = range(max(len(pieces), 1))
        spans = {name: slice(start + own.start, start + own.stop) for name, own in places.items()}
        marks = dict(zip(GENERATED_MARKS, ([start], [start + len(new.tokens) - 1]), strict=True))
        tokens = np.append(text.tokens, new.tokens).astype(np.int32)
        spans["prompt"] = text.spans["prompt"]
        found.append(text._replace(tokens=tokens, marks=text.marks | marks, spans=spans))
    return found
