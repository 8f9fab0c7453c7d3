"""Training one toy transformer, resumably."""

import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from ...system.atomic import digest, remove, write_bytes
from ...system.errors import InputError, ModelError
from ...tasks.sequences import PAIRS, sequences
from .model import CONFIG, ToyTransformer, load_toy, save_toy

PROGRESS = "progress.safetensors"
SAVE_EVERY_SECONDS = 15
CURVE_POINTS = 200
WIDEST_COMPILED = 8


@dataclass(frozen=True)
class Recipe:
    """How to train, with Adam on the squared error of the predictions made at x positions."""

    steps: int
    rate: float
    one_cycle: bool = False
    clip: float | None = None
    first_pairs: int = PAIRS
    batch: int = 64

    def rate_at(self, step: int) -> float:
        if not self.one_cycle:
            return self.rate
        done = (step + 0.5) / self.steps
        if done < 0.15:
            return self.rate * done / 0.15
        return self.rate * (1 + math.cos(math.pi * (done - 0.15) / 0.85)) / 2

    def pairs_at(self, step: int) -> int:
        """The context grows between a quarter and three quarters of the way.

        With whole sequences from the start, a short run often stays at predicting zero.
        """
        grown = min(max(2 * step / self.steps - 0.5, 0), 1)
        return round(self.first_pairs + grown * (PAIRS - self.first_pairs))


PRESETS = {
    "paper": Recipe(steps=20_000 * 63, rate=1e-3),  # 63 batches make an epoch of 4,000 sequences
    "quick": Recipe(steps=5000, rate=5e-3, one_cycle=True, clip=1.0, first_pairs=4),
}


def squared_errors(model: ToyTransformer, sequences_bt: Tensor) -> Tensor:
    """(batch, pairs): the output at each x, against the y that follows it."""
    return (model(sequences_bt)[:, ::2] - sequences_bt[:, 1::2]) ** 2


class Trainer:
    """A model with its optimiser. Each step depends only on the seed and the step's number."""

    def __init__(self, model: ToyTransformer, recipe: Recipe, device: str) -> None:
        self.model, self.recipe = model.to(device), recipe
        self.optimizer = torch.optim.Adam(model.parameters(), fused=True)
        self.data = torch.from_numpy(sequences("train")[1]).to(device)
        self.step = 0
        self.curve = torch.zeros(2, min(CURVE_POINTS, recipe.steps), dtype=torch.float64)  # sums, counts

    def advance(self) -> float:
        recipe = self.recipe
        epoch, batch = divmod(self.step, math.ceil(len(self.data) / recipe.batch))
        chosen = _order(self.model.shape["seed"], epoch, len(self.data))[batch * recipe.batch :][
            : recipe.batch
        ]
        loss = self.learn(chosen, 2 * recipe.pairs_at(self.step))
        self.curve.numpy()[:, self.step * self.curve.shape[1] // recipe.steps] += loss, 1
        self.step += 1
        return loss

    def learn(self, chosen: np.ndarray, length: int) -> float:
        """A step on the first `length` numbers of these sequences. Returns the loss before it."""
        loss = squared_errors(self.model, self.data[torch.from_numpy(chosen), :length]).mean()
        self.optimizer.zero_grad()
        loss.backward()
        if self.recipe.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip)
        self.optimizer.param_groups[0]["lr"] = self.recipe.rate_at(self.step)
        self.optimizer.step()
        return loss.item()

    def save(self, path: Path) -> None:
        tensors = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"adam/{index}/{name}": value for name, value in state.items()}
        tensors |= {"curve": self.curve, "recipe": _as_tensor(json.dumps(asdict(self.recipe)))}
        tensors = {name: value.cpu().clone() for name, value in tensors.items()}
        write_bytes(path, save(tensors | {"checksum": _checksum(tensors)}))

    def restore(self, path: Path) -> None:
        saved = path.read_bytes()
        try:
            tensors = load(saved)
            whole = torch.equal(tensors.pop("checksum"), _checksum(tensors))
        except Exception:
            tensors, whole = {}, False
        if not whole:
            raise ModelError(f"The checkpoint {path} is damaged. Delete it to train this model afresh.")
        _require_recipe(path.parent, json.loads(bytes(tensors["recipe"].tolist())), self.recipe)
        self.model.load_state_dict({name: tensors[f"model/{name}"] for name in self.model.state_dict()})
        optimizer = self.optimizer.state_dict()
        for key, value in tensors.items():
            if key.startswith("adam/"):
                _, index, name = key.split("/")
                optimizer["state"].setdefault(int(index), {})[name] = value.clone()
        self.optimizer.load_state_dict(optimizer)
        self.curve = tensors["curve"].clone()
        self.step = int(self.curve[1].sum())


class CompiledTrainer(Trainer):
    """For narrow models, where PyTorch's time is nearly all overhead.

    The model's weights and Adam's moments are views of three vectors, so either trainer resumes the other's work.
    """

    def __init__(self, model: ToyTransformer, recipe: Recipe, device: str) -> None:
        from .kernel import compiled, kept_size
        from .lanes import aligned

        super().__init__(model, recipe, device)
        shape, count = model.shape, sum(each.numel() for each in model.parameters())
        self.vectors, self.gradient = np.zeros((3, count), np.float32), np.zeros(count, np.float32)
        self.room = aligned(kept_size(shape["depth"], shape["width"], shape["context"], count))
        self.kernel = compiled(shape["width"])
        self._gather()

    def _gather(self) -> None:
        parameters = list(self.model.parameters())
        views = torch.from_numpy(self.vectors).split([each.numel() for each in parameters], dim=1)
        for parameter, own in zip(parameters, views, strict=True):
            weights, *moments = (each.view_as(parameter) for each in own)
            parameter.data, state = weights.copy_(parameter.data), self.optimizer.state[parameter]
            for name, moment in zip(("exp_avg", "exp_avg_sq"), moments, strict=True):
                state[name] = moment.copy_(state.get(name, moment))

    def learn(self, chosen: np.ndarray, length: int) -> float:
        (weights, mean, square), gradient, shape = self.vectors, self.gradient, self.model.shape
        batch = np.ascontiguousarray(self.data.numpy()[chosen, :length])
        loss = self.kernel(weights, batch, shape["depth"], shape["context"], self.room, gradient)
        (first, second), steps = self.optimizer.defaults["betas"], self.step + 1
        with np.errstate(all="ignore"):  # a loss that is not finite is reported as divergence
            if self.recipe.clip:
                gradient *= min(self.recipe.clip / (np.linalg.norm(gradient) + 1e-6), 1)
            mean += (1 - first) * (gradient - mean)
            square += (1 - second) * (gradient * gradient - square)
            size = np.sqrt(square) / math.sqrt(1 - second**steps) + self.optimizer.defaults["eps"]
            weights -= self.recipe.rate_at(self.step) / (1 - first**steps) * mean / size
        return loss

    def save(self, path: Path) -> None:
        for state in self.optimizer.state.values():
            state["step"] = torch.tensor(float(self.step))
        super().save(path)

    def restore(self, path: Path) -> None:
        super().restore(path)
        self._gather()


def trainer_for(shape: dict[str, int], recipe: Recipe, device: str) -> Trainer:
    model = ToyTransformer(**shape)
    if device == "cpu" and shape["width"] <= WIDEST_COMPILED:
        from numba.core import config

        if not vars(config)["DISABLE_JIT"]:
            return CompiledTrainer(model, recipe, device)
    return Trainer(model, recipe, device)


def resumed(folder: Path, shape: dict[str, int], recipe: Recipe, device: str) -> Trainer:
    trainer = trainer_for(shape, recipe, device)
    with suppress(FileNotFoundError):
        trainer.restore(folder / PROGRESS)
    return trainer


@lru_cache(1)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _as_tensor(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def _checksum(tensors: dict[str, Tensor]) -> Tensor:
    return _as_tensor(digest(save(dict(sorted(tensors.items())))))


def _require_recipe(folder: Path, saved: dict[str, Any], recipe: Recipe) -> None:
    if saved != asdict(recipe):
        named = {name: asdict(each) for name, each in PRESETS.items()}
        flags = [
            f"--steps {saved['steps']} and " * (each != saved) + f"--preset {name}"
            for name, each in named.items()
            if each | {"steps": saved["steps"]} == saved
        ]
        raise InputError(
            f"{folder} was trained with another preset or number of steps. "
            + (f"Give {flags[0]}, or use another folder." if flags else "Use another folder.")
        )


def finished(folder: Path, recipe: Recipe) -> dict[str, Any] | None:
    """The record of a whole checkpoint, or None if there is training to do."""
    if not (folder / CONFIG).exists():
        return None
    try:
        record = load_toy(folder)[1]
    except ModelError:
        return None
    _require_recipe(folder, record["recipe"], recipe)
    return record


def fit(
    folder: Path, shape: dict[str, int], recipe: Recipe, device: str, report: Callable[[int], object]
) -> dict[str, Any]:
    """Train a model into `folder` from wherever it stopped, calling `report` with the step reached."""
    if record := finished(folder, recipe):
        return record
    folder.mkdir(parents=True, exist_ok=True)
    trainer = resumed(folder, shape, recipe, device)
    saved = time.monotonic()
    while trainer.step < recipe.steps:
        if not math.isfinite(trainer.advance()):
            return {"diverged_at": trainer.step}
        if time.monotonic() - saved > SAVE_EVERY_SECONDS:
            trainer.save(folder / PROGRESS)
            saved = time.monotonic()
        report(trainer.step)
    with torch.no_grad():
        # The first prediction of a sequence has nothing to go on.
        mse = squared_errors(trainer.model, torch.from_numpy(sequences("test")[1]).to(device))[:, 1:].mean()
    if not mse.isfinite():
        return {"diverged_at": trainer.step}
    sums, counts = trainer.curve
    curve = {"step": counts.cumsum(0).long().tolist(), "loss": (sums / counts).tolist()}
    write_bytes(folder / "losses.json", json.dumps(curve).encode())
    record = {"recipe": asdict(recipe), "mse": mse.item()}
    save_toy(trainer.model, folder, **record)
    remove(folder / PROGRESS)
    return record
