"""What `--dry-run` shows: a few prompts as the model will see them."""

import numpy as np

from .job import Job

EXAMPLES = 3
TOKENS = 120


def preview(job: Job) -> str:
    corpus, lines = job.corpus, []
    for index in np.unique(np.linspace(0, len(corpus) - 1, EXAMPLES).astype(int)).tolist():
        example_id, tokens = corpus.labels["example_id"][index], corpus.sequence(index)
        shown = job.handler.show(tokens)
        marks = corpus.marks.filter(example_id=example_id).select("mark", "position").rows()
        for mark, position in marks:
            shown[position] += f"<{mark}>"
        if len(shown) > TOKENS:  # keep both ends, and what is marked
            kept = {*range(TOKENS // 2), *range(len(shown) - TOKENS // 2, len(shown)), *(p for _, p in marks)}
            shown = [
                piece if p in kept else "…" for p, piece in enumerate(shown) if p in kept or p - 1 in kept
            ]
        lines.append(f"{job.task.source(example_id)}, {len(tokens)} tokens")
        if answer := corpus.prompts["answer"][index]:
            lines[-1] += f", answer {answer!r}"
        lines.append("  " + " ".join(shown))
    labels = ", ".join(f"{name} ({kind})" for name, kind in list(corpus.labels.schema.items())[1:])
    return "\n".join([*lines, f"Labels: {labels or 'none'}", job.describe()])
