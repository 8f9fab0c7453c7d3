"""What the options of `extract` ask of any model."""

import re
from typing import NamedTuple, Self

from ...schemas.sampling import Sampling
from ...schemas.spelling import JOINS
from ...system.errors import InputError, require_at_least, require_choice
from ...tasks.base import Task
from ...tasks.conversations import SYSTEM
from ...tasks.framing import Frame
from ...tasks.marking import IN_REPLY, listed_marks
from ...tasks.prompts import Prompts
from ...tasks.registry import make_task
from ...tasks.replies import ReplyRules
from ..options import Options
from .corpus import DOCUMENT


class Asked(NamedTuple):
    task: Task
    frame: Frame
    replies: ReplyRules
    sampling: Sampling | None
    """With --generate."""

    @classmethod
    def of(cls, options: Options) -> Self:
        frame = Frame.of(options.chat, options.chat_kwargs, options.system, options.prefix)
        sampling, marks = _sampling(options), listed_marks(options.mark)
        _require_plain_text(options)
        require_choice("--join", options.join or "none", JOINS)
        if options.against and (options.generate or not options.predict):
            raise InputError(
                "--against scores two answers right after the prompt: no --generate, and no --no-predict."
            )
        task = make_task(
            vars(options) | {"mark": [each for each in marks if not each.startswith(IN_REPLY)] or None}
        )
        if options.window:
            task.groups = {"*": DOCUMENT}
        task.notes += _backslashes(options)
        if (
            options.chat
            and isinstance(task, Prompts)
            and task.records.find(SYSTEM)
            and not task.wording.of_messages
        ):
            task.notes.append(
                "The column system is only a label here. For the model to see it, give conversations."
            )
        in_reply = [each for each in marks if each.startswith(IN_REPLY)]
        replies = ReplyRules(task, in_reply, options.answer_pattern, options.mean_over, bool(sampling))
        return cls(task, frame, replies, sampling)


def _require_plain_text(options: Options) -> None:
    """A window has no start of its own to frame, and no end to answer."""
    require_at_least(1, window=options.window)
    if not options.window:
        return
    if options.prompts is None and options.dataset is None:
        raise InputError("--window cuts the texts of --prompts or --dataset.")
    for name in ("chat", "system", "prefix", "shots", "answer_column", "choices", "generate", "truncate"):
        if getattr(options, name):
            raise InputError(f"--window cannot go with --{name.replace('_', '-')}.")


def _backslashes(options: Options) -> list[str]:
    """A shell passes `\\n` on as two characters."""
    texts = {"template": options.template, "prefix": options.prefix, "system": options.system}
    return [
        f"--{name} holds a backslash and {found[1]!r}, and the model sees those two characters. For a line break or "
        f"a tab, write $'…\\{found[1]}…' in bash or zsh, or put a real one between the quotes."
        for name, text in texts.items()
        if (found := re.search(r"\\([nt])", text or ""))
    ]


def _sampling(options: Options) -> Sampling | None:
    require_at_least(1, generate=options.generate, batch_size=options.batch_size)
    if options.generate:
        return Sampling.of(
            options.generate, options.temperature, options.top_p, options.samples, options.seed
        )
    for name in ("temperature", "top_p", "samples", "batch_size"):
        if getattr(options, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} goes with --generate.")
    return None
