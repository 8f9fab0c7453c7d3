"""What `--dry-run` shows: a few prompts as the model will see them."""

import numpy as np
import polars as pl

from ...schemas.joining import is_doubtful
from ...system.terminal import printable
from .job import Job

EXAMPLES = 3
TOKENS, ANSWERS = 120, 8


def preview(job: Job) -> str:
    corpus, lines = job.corpus, []
    for index in np.unique(np.linspace(0, len(corpus) - 1, EXAMPLES).astype(int)).tolist():
        example_id, tokens = corpus.labels["example_id"][index], corpus.sequence(index)
        shown = job.handler.show(tokens)
        marks = corpus.marks.filter(example_id=example_id).select("mark", "position").rows()
        for mark, position in marks:
            shown[position] += f"<{mark}>"
        if len(shown) > TOKENS:  # keep both ends, and what is marked
            kept = {*range(TOKENS // 2), *range(len(shown) - TOKENS // 2, len(shown))}
            kept |= {position for _, position in marks[:TOKENS]}
            shown = [
                piece if p in kept else "…" for p, piece in enumerate(shown) if p in kept or p - 1 in kept
            ]
        lines.append(f"{job.task.source(corpus.prompt_id(index))}, {len(tokens)} tokens")
        own = corpus.prompts.row(index, named=True)
        if own["answers"]:
            lines[-1] += f", answer {_either(list(map(repr, own['answers'])))}"
        lines.append("  " + " ".join(shown))
        right, wrong, *choices = own["scored"]
        for words, answer in (
            ("followed by", [each for choice in choices for each in choice] or right),
            ("against", wrong),
        ):
            if answer:
                lines.append(
                    f"  {words} {_either([' '.join(job.handler.show(np.array(each))) for each in answer])}"
                )
        if not job.options.join and any(
            is_doubtful(str(corpus.text(index)), each) for each in own["answers"]
        ):
            lines.append("  The model will decide whether a space goes before that, unless you give --join.")
    lines.append(f"Labels: {_typed(corpus.labels.drop('example_id')) or 'none'}")
    if of_marks := _typed(corpus.marks.drop("example_id", "mark", "position")):
        lines.append(f"Labels of marks: {of_marks}")
    return "\n".join(map(printable, [*lines, job.describe()]))


def _either(texts: list[str]) -> str:
    return " or ".join(texts[:ANSWERS]) + f" or {len(texts) - ANSWERS:,} more" * (len(texts) > ANSWERS)


def _typed(frame: pl.DataFrame) -> str:
    return ", ".join(f"{name} ({kind})" for name, kind in frame.schema.items())
