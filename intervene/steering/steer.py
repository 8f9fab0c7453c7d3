"""`steer`: set a label, add a direction or ablate, beside random directions of the same norm."""

from dataclasses import replace
from typing import Any

from ...analyze.common.asking import analysis
from ...analyze.common.samples import find_examples
from ...store.runs import Run
from ...system.errors import InputError, require_at_least
from ...system.terminal import caution
from .aim import Aim
from .answers import steer_answers
from .options import SteerOptions
from .result import SteerResult
from .texts import steer_texts
from .texts_result import SteerTextResult

FOR_TEXTS = (
    *("prompts", "text_column", "max_new_tokens", "on", "temperature", "top_p", "samples"),
    *("chat", "chat_kwargs", "system", "encoding"),
)
"""Any of these asks for text."""


FOR_ANSWERS = ("watch", "answer", "against", "metric", "by", "group", "subspace")


@analysis(SteerOptions)
def steer(run: Run, options: SteerOptions) -> SteerResult | SteerTextResult:
    """Edit the stream, and report the model's answers to stored prompts, or the text that it generates.

    A reverse `probe` sets its label to `value`. Any other probe, or a `direction`, is added at each of
    `strengths`. `ablate` is zero, mean or direction. It generates if given a prompt that the run lacks, several
    layers, or any option that is about text. docs/reference/steering.md describes each option.
    """
    aim, given = Aim.of(run, options), {name for name, value in vars(options).items() if value is not None}
    generates = len(aim.sites) > 1 or bool(given.intersection(FOR_TEXTS))
    only_a_prompt = "prompt" in given and given.isdisjoint(
        ("watch", "answer", "against", "metric", "by", "example")
    )
    if not generates and only_a_prompt and not _holds(run, options.prompt):
        run.tokenizer  # noqa: B018 - a toy run has none, and says so
        caution("The run does not have this prompt, so text is generated after it.")
        generates = True
    if generates:
        refused = [f"--{name}" for name in FOR_ANSWERS if name in given]
        refused += [f"--ablate {aim.ablate}"] * (aim.ablate in ("zero", "mean")) + [
            "A reverse probe"
        ] * aim.sets_label
        if refused:
            raise InputError(
                f"{refused[0]} is for the answers to stored prompts, at one layer, and cannot be used while generating."
            )
        require_at_least(0, controls=options.controls)
        controls = 1 if options.controls is None else options.controls
        return steer_texts(run, aim, replace(options, at=options.at or "all", controls=controls))
    for name in sorted(given & {"batch_size", "dtype"}):
        raise InputError(
            f"--{name.replace('_', '-')} is for generating text. Leave it out, or ask for text with --max-new-tokens."
        )
    require_at_least(1, controls=options.controls)
    return steer_answers(run, aim, replace(options, at=options.at or "last", controls=options.controls or 39))


def _holds(run: Run, prompt: Any) -> bool:
    if not isinstance(prompt, str) or not prompt.strip():
        return False
    try:
        return bool(find_examples(run, None, prompt))
    except InputError:
        return False
