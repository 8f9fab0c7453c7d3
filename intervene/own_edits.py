"""`run_edits`: the one mechanism, for experiments of a user's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..analyze.common.samples import find_examples, require_run
from ..schemas.edits import Edit
from ..schemas.sites import Site
from ..store.runs import Run
from ..system.errors import InputError
from .common.cases import load_cases


@dataclass(frozen=True)
class EditedOutputs:
    """A line for each variant: the chosen logits after the prompt, or a toy model's outputs."""

    values: np.ndarray
    baseline: np.ndarray
    """The same without the edits, from the same batch."""
    noise_floor: float


def run_edits(
    run: Run,
    variants: Sequence[tuple[int, Sequence[Edit]]],
    *,
    read: Sequence[int] | None = None,
    model: Any = None,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> EditedOutputs:
    """Run each variant, an `example_id` with its edits, through the run's model in float32. Nothing is saved.

    `read` chooses token ids, or for a toy model positions; by default all.
    """
    from ..extract.engine.editor import Editor
    from ..extract.engine.variants import Variant

    ids = find_examples(require_run(run), [example_id for example_id, _ in variants], None)
    cases = {case.id: case for case in load_cases(run, ids)}
    placed = [
        (cases[example_id], [cases[example_id].place(edit) for edit in edits])
        for example_id, edits in variants
    ]
    with Editor(run, model=model, device=device, trust_remote_code=trust_remote_code) as editor:
        if sites := {Site(edit.site, edit.layer) for _, edits in placed for edit in edits}:
            editor.open_up(sites)
        count = min(editor.engine.adapter.n_readable(case.tokens) for case in cases.values())
        chosen = list(range(count) if read is None else map(int, read))
        if not all(0 <= each < count for each in chosen):
            raise InputError(f"`read` takes numbers from 0 to {count - 1}.")
        found = editor.outcomes(
            [Variant(case.tokens, edits, read=chosen) for case, edits in placed], "Editing"
        )
    values, baseline = np.array([[each.values, each.base.values] for each in found], np.float32).swapaxes(
        0, 1
    )
    return EditedOutputs(values, baseline, editor.noise_floor)
