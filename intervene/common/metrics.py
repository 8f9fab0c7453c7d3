"""A metric makes one number of the model's output for each example."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...schemas.spelling import Answer, extending
from ...store.answers import answer_label, wrong_label
from ...store.runs import Run
from ...system.errors import InputError, require_choice
from ...system.inputs import remark
from .answers import spell
from .cases import Case
from .pairs import Pair, Pairs

if TYPE_CHECKING:
    from torch import Tensor

    from ...extract.engine.editor import Editor
    from ...extract.engine.variants import Output

LOGIT_DIFF, PROB_DIFF, LOGPROB, KL = NAMES = ("logit-diff", "prob-diff", "logprob", "kl")
MIN_GAP = 100
"""A difference must be this many times its rounding, or dividing by it would magnify that."""


class Wanted(NamedTuple):
    """An answer for each pair: a text, or a list of them, which is a set."""

    name: str
    of: Callable[[Pair], Any]
    label: str | None = None

    @classmethod
    def labelled(cls, run: Run, label: str | None) -> "Wanted":
        """By default the run's right answer, or else the model's own."""
        label = label or answer_label(run) or "prediction"
        run.look_for(label)
        require_choice("label of an example", label, run.examples.columns)
        whole = run.answers.whole(label)
        return cls(label, lambda pair: pair.example.labels[whole], whole)

    @classmethod
    def text(cls, text: Any) -> "Wanted":
        return cls(f"“{text}”", lambda pair: text)


class Metric(ABC):
    words: str
    """What it is, for a sentence."""
    wanted: Sequence[Wanted] = ()
    """The right answer and any wrong one, if it reads them."""
    worse = -1
    """The sign of a change for the worse."""
    in_logits = True
    """Whether its rounding is that of a logit, and not relative to its size."""

    @property
    def needs(self) -> str:
        """What a pair has if it fits."""
        names = " and ".join(each.name for each in self.wanted)
        return f"different values of {names}" if len(self.wanted) > 1 else f"a value of {names}"

    def rounding(self, model: "Editor", values: np.ndarray) -> np.ndarray:
        """How far each of its values may be off."""
        return model.noise_floor * (np.ones_like(values) if self.in_logits else np.abs(values).clip(max=1))

    def fits(self, pair: Pair) -> bool:
        return tells_apart(pair.base.run, [each.of(pair) for each in self.wanted])

    @abstractmethod
    def asking(self, model: "Editor", pairs: Sequence[Pair]) -> list[dict[str, Any]]:
        """For each pair, which fits, the fields of a `Variant` that measure its base."""


def tells_apart(run: Run, answers: Sequence[Any]) -> bool:
    """Whether each is there, and no wrong one is the right one."""
    return all(run.answers.texts(each) for each in answers) and not any(
        run.answers.same(answers[0], each) for each in answers[1:]
    )


def _measure(function: Callable[["Output"], "Tensor"], name: str | None) -> Any:
    from ...extract.engine.variants import Measure

    return Measure(function, name)


class OfAnswers(Metric):
    def __init__(self, name: str, *wanted: Wanted) -> None:
        self.name, self.wanted, self.in_logits = name, wanted, name != PROB_DIFF
        quantity = {LOGIT_DIFF: "logit", PROB_DIFF: "probability", LOGPROB: "log-probability"}[name]
        self.words = f"the {quantity} of " + " less that of ".join(each.name for each in wanted)

    def asking(self, model: "Editor", pairs: Sequence[Pair]) -> list[dict[str, Any]]:
        spelled = iter(spell(model, [(pair.base, each.of(pair)) for pair in pairs for each in self.wanted]))
        return [self._asking([next(spelled) for _ in self.wanted]) for _ in pairs]

    def _asking(self, answers: list[Answer]) -> dict[str, Any]:
        """An answer that begins the other, as 1 does 12, keeps only the probability that is its own."""
        longer = {
            side: found for side, answer in enumerate(answers) if (found := extending(answer, answers[~side]))
        }
        measure = _measure(partial(self._of, list(longer)), f"{self.name} {list(longer)}")
        return {"answers": [*answers, *longer.values()], "measure": measure}

    def _of(self, begin_the_other: list[int], output: "Output") -> "Tensor":
        logprobs = list(output.scores)
        for side, longer in zip(begin_the_other, logprobs[len(self.wanted) :], strict=True):
            logprobs[side] = logprobs[side] + (-(longer - logprobs[side]).clamp(max=-1e-7).expm1()).log()
        if self.name == LOGPROB:
            return logprobs[0]
        return logprobs[0] - logprobs[1] if self.name == LOGIT_DIFF else logprobs[0].exp() - logprobs[1].exp()


class Divergence(Metric):
    words, worse = "the KL divergence from the unedited output", 1

    def asking(self, model: "Editor", pairs: Sequence[Pair]) -> list[dict[str, Any]]:
        from ...extract.engine.decoding import divergence

        measure = _measure(lambda output: divergence(output.unedited, output.logits), KL)
        return [{"read": [0], "measure": measure}] * len(pairs)


class Function(Metric):
    """A user's `function(logits, example)`."""

    in_logits = False

    def __init__(self, function: Callable[["Tensor", Mapping[str, Any]], Any]) -> None:
        self.function = function
        name = getattr(function, "__name__", "")
        self.words = name if name.isidentifier() else "the metric"

    def asking(self, model: "Editor", pairs: Sequence[Pair]) -> list[dict[str, Any]]:
        return [{"read": [0], "measure": _measure(partial(self._of, pair.example), None)} for pair in pairs]

    def _of(self, case: Case, output: "Output") -> "Tensor":
        import torch

        value = self.function(output.logits.cpu().float().clone(), dict(case.labels))
        try:
            number = torch.as_tensor(value, dtype=torch.float64).reshape(())
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"A metric must return one number, and for {case} it gave {value!r:.80}."
            ) from None
        if not number.isfinite():
            raise InputError(f"A metric must be finite, and for {case} it gave {float(number)}.")
        if output.logits.requires_grad and not number.requires_grad:
            raise InputError(
                "For a gradient, the metric must return a tensor that is computed from the logits."
            )
        return number


class Predictions(Metric):
    """A toy model's, at some positions of each pair; by default at its last. The number is the last of them."""

    words = "the last prediction"

    def __init__(self, positions: Mapping[int, Sequence[int]] | None = None) -> None:
        self.positions = positions

    def asking(self, model: "Editor", pairs: Sequence[Pair]) -> list[dict[str, Any]]:
        positions = self.positions
        if positions is None:
            last = dict(
                model.run.tokens.drop_nulls("expected")
                .group_by("example_id")
                .last()["example_id", "position"]
                .rows()
            )
            positions = {pair.number: [last[pair.base.id]] for pair in pairs}
        measure = _measure(lambda output: output.scores[-1:].sum(), self.words)
        return [{"read": positions.get(pair.number, []), "measure": measure} for pair in pairs]


def choose_metric(
    run: Run,
    metric: Any = None,
    answer: str | Wanted | None = None,
    against: str | Wanted | None = None,
) -> Metric:
    """`metric` is logit-diff, prob-diff, logprob, kl, or a function of the logits and the example's labels.

    `answer` and `against` are the labels with the right answer and the wrong one. By default the metric is
    logit-diff if there is a wrong one, and otherwise logprob.
    """
    if not run.kind.has_tokenizer:
        if metric is not None or isinstance(against, str):
            raise InputError("A toy model gives numbers, so it takes no --metric or --against.")
        return Predictions()
    if not callable(metric):
        metric = (LOGPROB if against is None else LOGIT_DIFF) if metric is None else metric
        require_choice("metric", metric, NAMES)
    reads = {LOGIT_DIFF: 2, PROB_DIFF: 2, LOGPROB: 1}.get(str(metric), 0)
    for flag, label in [("--answer", answer), ("--against", against)][reads:]:
        if isinstance(label, str):
            remark(f"This metric does not use {flag}.")
    if callable(metric):
        run.look_for(*run.examples.columns)
        return Function(metric)
    if metric == KL:
        return Divergence()
    if answer is None and not answer_label(run) and not run.examples["prediction"].count():
        raise InputError(
            f"The run {run.name!r} has no answers and no predictions to score. Name a label with --answer, or use "
            "--metric kl."
        )
    wanted = [answer]
    if metric != LOGPROB:
        if not (against := against or wrong_label(run)):
            raise InputError(
                f"{metric} needs a wrong answer to set against the right one. Name it with --against."
            )
        wanted.append(against)
    return OfAnswers(
        metric, *(each if isinstance(each, Wanted) else Wanted.labelled(run, each) for each in wanted)
    )


def metric_between(run: Run, pairs: Pairs, metric: Any, answer: str | None, against: str | None) -> Metric:
    """For clean and corrupted prompts. The wrong answer is by default the corrupted one's own, or else the run's."""
    wrong: str | Wanted | None = against
    if wrong is None and run.kind.has_tokenizer:
        right = Wanted.labelled(run, answer)

        def corrupted(pair: Pair) -> Any:
            return right.of(pair._replace(example=pair.source if pair.base is pair.example else pair.base))

        wrong = Wanted(f"the corrupted prompt's {right.name}", corrupted)
        if not any(tells_apart(run, [right.of(pair), wrong.of(pair)]) for pair in pairs) and (
            own := wrong_label(run)
        ):
            wrong = Wanted.labelled(run, own)
    return choose_metric(run, metric, answer, wrong)


def fitting(pairs: Pairs, metric: Metric, against: str | None) -> Pairs:
    """Those that the metric can measure."""
    if all(fits := [metric.fits(pair) for pair in pairs]):
        return pairs
    if not any(fits):
        cure = " Name the wrong answer with --against." * (len(metric.wanted) > 1 and not against)
        raise InputError(f"A pair needs {metric.needs}, and none has that.{cure}")
    remark(f"Left out {len(pairs) - sum(fits)} of {len(pairs)} pairs, since each needs {metric.needs}.")
    return pairs.where(fits)
