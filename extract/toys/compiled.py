"""Training a narrow toy with the compiled gradient. At such widths PyTorch's time is nearly all overhead."""

import math
from pathlib import Path

import numpy as np
import torch

from .kernel import compiled, kept_size
from .lanes import aligned
from .model import ToyTransformer
from .trainer import Recipe, Trainer


class CompiledTrainer(Trainer):
    """The model's weights and Adam's moments are views of three vectors, so either trainer resumes the other's work."""

    def __init__(self, model: ToyTransformer, recipe: Recipe, device: str) -> None:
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
