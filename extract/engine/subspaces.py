"""Learning the subspace whose interchange with a donor gives a wanted output."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from ...schemas.kinds import NUMBERS, TEXT
from ...schemas.sites import Site
from ...system.atomic import digest
from ...system.errors import Diverged, OutOfMemory
from ...system.terminal import progress, say
from ..model.devices import is_out_of_memory, to_device
from .batches import Batch
from .editor import Editor
from .edits import SiteEdit
from .passes import OUTPUT, Read

BATCH = 32
SAVED_EVERY = 25
LOSSES = {
    TEXT: lambda outputs, wanted: cross_entropy(outputs, wanted.long()),
    NUMBERS: lambda outputs, wanted: mse_loss(outputs[:, 0], wanted.float()),
}


class Lesson(NamedTuple):
    """An input, the positions to edit and to read, and the tokens or numbers that should be read."""

    inputs: np.ndarray
    edited: Sequence[int]
    read: np.ndarray
    wanted: np.ndarray


class SubspaceTrainer:
    """The lessons stay in fixed batches, each of which keeps the work that no edit changes."""

    def __init__(self, editor: Editor, lessons: Sequence[Lesson]) -> None:
        self.editor, self.lessons, self.batches = editor, lessons, dict[range, Batch]()
        self.starts = np.cumsum([0, *(len(lesson.edited) for lesson in lessons)])
        self.n_batches = -(-len(lessons) // BATCH)
        self.keeps, self.at_once = True, BATCH
        """Short of memory, no work is kept, and then a step's gradient is summed over smaller batches."""

    def train(
        self,
        site: Site,
        gaps: np.ndarray,
        marks: np.ndarray,
        axes: np.ndarray,
        start: np.ndarray,
        steps: int,
        rate: float,
    ) -> tuple[np.ndarray, list[float]]:
        """An orthonormal basis (marks, width, rank) for each mark, and each step's loss.

        `gaps` (samples, width) is each donor less its example, and `marks` numbers their marks. Each basis is
        sought within `axes` (marks, width, k), from `start` (marks, k, rank).
        """
        along = np.zeros((len(gaps), axes.shape[2]), np.float32)
        for mark, own in enumerate(axes):
            along[marks == mark] = gaps[marks == mark] @ own
        key = digest(
            b"".join(each.tobytes() for each in (along, start, *(each.wanted for each in self.lessons)))
        )
        state = {"weights": start.tolist(), "moments": np.zeros((2, *start.shape)).tolist(), "losses": []}
        with progress(f"Aligning {site.name} of layer {site.layer}", steps) as advance:
            for first in range(0, steps, SAVED_EVERY):
                some = range(first, min(first + SAVED_EVERY, steps))
                work = partial(self._advance, state, some, steps, rate, site, along, marks, axes)
                state = self.editor.recall(digest(repr((key, site, some, steps, rate)).encode()), work)
                advance(len(some))
        for batch in self.batches.values():
            batch.kept.pop(Site("resid_pre", site.layer), None)
        losses = state["losses"]
        if np.mean(losses[-self.n_batches :]) > 2 * np.mean(losses[: self.n_batches]):
            raise _diverged(site, "its loss doubled")
        return (axes @ np.linalg.qr(np.array(state["weights"])).Q).astype(np.float32), losses

    def _advance(
        self,
        state: dict[str, Any],
        some: range,
        steps: int,
        rate: float,
        site: Site,
        along: np.ndarray,
        marks: np.ndarray,
        axes: np.ndarray,
    ) -> dict[str, Any]:
        """Adam, at a rate that falls to zero."""
        weights = torch.tensor(state["weights"], dtype=torch.float64, requires_grad=True)
        optimizer, losses = torch.optim.Adam([weights], eps=1e-12), list(state["losses"])
        mean, square = torch.tensor(state["moments"], dtype=torch.float64)
        optimizer.state[weights] = {
            "step": torch.tensor(float(some.start)),
            "exp_avg": mean,
            "exp_avg_sq": square,
        }
        for step in some:
            numbers = range(len(self.lessons))[step % self.n_batches * BATCH :][:BATCH]
            lines = slice(self.starts[numbers.start], self.starts[numbers.stop])
            with torch.enable_grad():
                bases, gaps = torch.linalg.qr(weights).Q.float(), torch.from_numpy(along[lines])
                moves = torch.zeros(len(gaps), axes.shape[1])
                for mark, basis in enumerate(bases):
                    own = torch.from_numpy(marks[lines] == mark)
                    moves[own] = gaps[own] @ basis @ (torch.from_numpy(axes[mark]) @ basis).T
                loss, slope = self._loss_and_slope(numbers, site, moves.detach())
                (weights.grad,) = torch.autograd.grad(moves, weights, slope)
            optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
            optimizer.step()
            losses.append(loss)
            if not (np.isfinite(losses[-1]) and weights.square().sum().isfinite()):
                raise _diverged(site, f"at step {step + 1} its numbers were no longer finite")
        return {"weights": weights.tolist(), "moments": [mean.tolist(), square.tolist()], "losses": losses}

    def _loss_and_slope(self, numbers: range, site: Site, moves: Tensor) -> tuple[float, Tensor]:
        """The mean loss of some lessons, and its gradient by their moves."""
        total = sum(len(self.lessons[number].wanted) for number in numbers)
        while True:
            pieces = [numbers[start : start + self.at_once] for start in range(0, len(numbers), self.at_once)]
            parts = moves.split([int(self.starts[each.stop] - self.starts[each.start]) for each in pieces])
            try:
                found = [
                    self._share(each, site, part, total) for each, part in zip(pieces, parts, strict=True)
                ]
                return sum(loss for loss, _ in found), torch.cat([slope for _, slope in found])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._make_room()

    def _make_room(self) -> None:
        self.batches.clear()
        if self.keeps:
            self.keeps = False
        elif self.at_once > 1:
            self.at_once //= 2
            say(f"Out of memory: training on {self.at_once} pairs at a time, with the same steps.")
        elif not self.editor.make_room(gradients=True):
            raise OutOfMemory("Out of memory in training on one pair. Its steps are kept. Try --device cpu.")

    def _share(self, numbers: range, site: Site, moves: Tensor, total: int) -> tuple[float, Tensor]:
        """What some lessons add to a mean over `total` outputs, and its gradient."""
        engine, lessons = self.editor.engine, self.lessons[numbers.start : numbers.stop]
        moves = to_device(moves, engine.adapter.device).requires_grad_()
        parts = moves.split([len(lesson.edited) for lesson in lessons])
        edits = [
            SiteEdit(site, place, lesson.edited, lambda values, part=part: values + part.to(values.device))
            for place, (lesson, part) in enumerate(zip(lessons, parts, strict=True))
        ]
        batch = self.batches.get(numbers) or engine.batch(
            [each.inputs for each in lessons], edits, packed=engine.abilities.packs
        )
        if self.keeps:
            self.batches[numbers] = batch
        slots = np.concatenate([path[lesson.read] for path, lesson in zip(batch.slots, lessons, strict=True)])
        (outputs,) = engine.run(batch, [Read(OUTPUT, slots)], edits, grad=True)
        wanted = np.concatenate([lesson.wanted for lesson in lessons]).astype(lessons[0].inputs.dtype)
        loss = LOSSES[engine.adapter.kind](outputs, to_device(wanted, outputs.device)) * (len(wanted) / total)
        (slope,) = torch.autograd.grad(loss, moves)
        return loss.item(), slope.cpu()


def _diverged(site: Site, how: str) -> Diverged:
    return Diverged(f"Training at {site.name} of layer {site.layer} diverged: {how}. Lower --rate.")
