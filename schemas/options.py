"""A command's options stand once, as a frozen dataclass or in its function's signature.

Each is annotated with a `Flag`. The command line, a result's saved parameters and the command that repeats
it are all read from there. Options that several commands share are declared here.
"""

import inspect
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import wraps
from numbers import Integral
from typing import (
    Annotated,
    Any,
    NamedTuple,
    ParamSpec,
    Self,
    TypeVar,
    dataclass_transform,
    get_args,
    get_origin,
)
from uuid import uuid4

from ..system.errors import InputError
from .sites import Names, Numbers, parse_labels, parse_names

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
MOST = {
    **dict.fromkeys(("samples", "controls", "shots", "points"), 10_000),
    **dict.fromkeys(("generate", "max_new_tokens"), 1_000_000),
    "steps": 10_000_000,
}
"""Options that multiply the work or the memory. More of any is a slip, and would never end."""


@dataclass(frozen=True)
class Flag:
    help: str
    metavar: str | None = None
    """LABEL, LABELS and LABEL[=KEY] say that it names labels, each of which may be a SQL expression."""
    saved: bool = True
    """False for an option that changes no number, such as where the model is."""
    listed: bool = False
    """Whether it is a list of names, which is saved as `a,b`."""
    repeated: bool = False
    positional: bool = False
    name: str | None = None
    """The flag's name, where Python does not allow it as the argument's."""


class Option(NamedTuple):
    kind: Any
    default: Any
    flag: Flag


def options_of(function: Callable[..., Any]) -> dict[str, Option]:
    """The arguments that have a flag. Any other is for Python alone."""
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if get_origin(parameter.annotation) is Annotated:
            kind, flag = get_args(parameter.annotation)
            found[name] = Option(kind, parameter.default, flag)
    return found


def saved_arguments(
    function: Callable[..., Any], arguments: Mapping[str, Any], apart: Collection[str] = ()
) -> dict[str, Any]:
    """The arguments that decide a result, but for those that the caller deals with `apart`."""
    saved = {}
    for name, option in options_of(function).items():
        if option.flag.saved and name not in apart:
            saved[name] = arguments[name]
            if option.flag.listed:
                parse = parse_labels if option.flag.metavar == "LABELS" else parse_names
                saved[name] = ",".join(parse(saved[name])) or None
    return saved


def split_key(named: str) -> tuple[str, str | None]:
    """`LABEL=KEY` as its two parts. An equals sign inside an expression parts nothing."""
    match = re.fullmatch(r"(?s)(.+)=([^=()'\"]+)(?<! end)", named, re.IGNORECASE)
    return (match[1], match[2]) if match else (named, None)


def require_sound(function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    """Refuse the values that mean nothing for any command."""
    for name, option in options_of(function).items():
        value, flag = arguments[name], "--" + name.replace("_", "-")
        if (
            option.flag.metavar == "LABEL"
            and option.kind in (str, str | None)
            and not isinstance(value, str | None)
        ):
            raise InputError(
                f"{flag} takes a label's name, not {type(value).__name__}. Add values of your own as a label first: "
                '`run.add_labels({"example_id": run.examples["example_id"], "mine": values})`. Then name "mine".'
            )
        if option.flag.metavar == "SQL" and not isinstance(value, str | None):
            raise InputError(
                f"{flag} takes SQL as text, such as \"topic = 'law'\", not {type(value).__name__}."
            )
        if name in ("target", "by", "at") and isinstance(value, str) and not value.replace(",", "").strip():
            raise InputError(f"{flag} is empty. Name {'marks, or all' if name == 'at' else 'a label'}.")
        if isinstance(value, int) and name == "seed" and not 0 <= value < 2**64:
            raise InputError(f"--seed must be at least 0 and under 2⁶⁴, not {value}.")
        most = MOST[name] if name in MOST else 2**62 - 1
        if isinstance(value, Integral) and name != "seed" and abs(int(value)) > most:
            raise InputError(f"{flag} is too large: {value:,}. It can be at most {most:,}.")


def takes(options: Callable[P, T]) -> Callable[[Callable[[T], R]], Callable[P, R]]:
    """Give a function the signature of the dataclass that it takes, for options that have to travel."""

    def decorate(function: Callable[[T], R]) -> Callable[P, R]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return function(options(*args, **kwargs))

        returned = inspect.signature(function).return_annotation
        vars(call)["__signature__"] = inspect.signature(options).replace(return_annotation=returned)
        return call

    return decorate


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
class _Fields:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


class Options(_Fields):
    """The options of an analysis. A subclass is a frozen dataclass, whose fields are given by name."""

    recompute: Annotated[bool, Flag("Do not return a saved result.", saved=False)] = False

    def saved(self, *apart: str, **settled: Any) -> dict[str, Any]:
        """The options that decide the result, without those `apart`, and with any values that are now `settled`.

        Two functions cannot be compared, so one gets a name that no other result has.
        """
        values, kind = vars(self) | settled, type(self)
        plain = {name: values[name] for name in values.keys() - options_of(kind).keys() - set(apart)}
        return {
            name: f"(the function {getattr(value, '__name__', '')} {uuid4().hex[:8]})"
            if callable(value)
            else value
            for name, value in (saved_arguments(kind, values, apart) | dict(sorted(plain.items()))).items()
        }

    def settled(self) -> Self:
        """With any default that follows from another option."""
        return self

    @property
    def relates_samples(self) -> bool:
        """Whether it needs to know which samples are related."""
        return "group" in vars(self)

    def labels(self) -> list[str]:
        """The labels, or expressions, that it names."""
        labels = [each for each in self.named("LABEL") if isinstance(each, str)]
        labels += [name for each in self.named("LABELS") for name in parse_labels(each)]
        return labels + [split_key(each)[0] for each in self.named("LABEL[=KEY]") if isinstance(each, str)]

    def named(self, metavar: str) -> list[Any]:
        options = options_of(type(self))
        return [getattr(self, name) for name, option in options.items() if option.flag.metavar == metavar]


DESCRIPTION = "What the task is and what its labels mean, for a reader of the report."
_SAMPLE = Flag("Use a seeded sample of this many examples.", "N")
NARROWING = Flag("Read only a seeded sample of this many examples.", "N")

At = Annotated[Names | None, Flag("Marks, such as last or op1,op2; or mean, or all.", "MARKS", listed=True)]
Where = Annotated[str | None, Flag("Keep the samples for which this SQL condition holds.", "SQL")]
Sites = Annotated[
    Names | None,
    Flag("Such as resid_post, attn_out, z or neurons. Default: the stream.", "SITES", listed=True),
]
Heads = Annotated[Names | None, Flag("Heads, as LAYER.HEAD: 9.6,10.0-3.", "HEADS", listed=True)]
Neurons = Annotated[Names | None, Flag("Neurons, as LAYER.NEURON: 9.123,10.0-99.", "NEURONS", listed=True)]
Features = Annotated[Numbers | None, Flag("An autoencoder's features: 12,40.", "RANGES")]
FeatureSite = Annotated[
    Names | None, Flag("The site of --features, if the run has several.", "NAME", listed=True)
]
Label = Annotated[str | None, Flag("A label, or a SQL expression.", "LABEL")]
Answer = Annotated[str | None, Flag("The label with each example's answer.", "LABEL")]
Against = Annotated[str | None, Flag("The label with the wrong answer to measure against.", "LABEL")]
Join = Annotated[
    str | None, Flag("space or none: what goes between a prompt and its answer. Default: the model decides.")
]
Layers = Annotated[
    Numbers | None, Flag("Layers, from 0, such as 0,8-12; -1 is the last. Default: all.", "RANGES")
]
OneSite = Annotated[str, Flag("resid_pre, attn_out, resid_mid, mlp_out or resid_post.")]
OneLayer = Annotated[int, Flag("The layer to edit, from 0.")]
By = Annotated[str | None, Flag("Split the result by this label.", "LABEL")]
ExampleIds = Annotated[Numbers | None, Flag("A stored example's id.", "ID")]
Prompt = Annotated[str | None, Flag("A stored example's text.", "TEXT")]
Seed = Annotated[int, Flag("The seed of every random choice.")]
Sample = Annotated[int, _SAMPLE]
SampleOrAll = Annotated[int | None, _SAMPLE]
Narrowing = Annotated[int | None, NARROWING]
Temperature = Annotated[float | None, Flag("Sample at this temperature. Default: greedy, or 1 to sample.")]
TopP = Annotated[float | None, Flag("Sample among the likeliest tokens that have this much chance.", "P")]
Samples = Annotated[int | None, Flag("How many texts to sample after each prompt.", "K")]
BatchSize = Annotated[int | None, Flag("The most texts to generate at once.", "N", saved=False)]
Prompts = Annotated[Any, Flag("Your prompts: txt, csv, tsv, json, jsonl, parquet, xlsx or conllu.", "FILE")]
Decimal = Annotated[str | None, Flag("The decimal sign, where a file's numbers are ambiguous.")]
Encoding = Annotated[
    str | None,
    Flag("A text file's encoding, such as cp1250 or euc-kr. Default: detected.", "NAME"),
]
Columns = Annotated[
    Names | None, Flag("Names for the columns of a file with no header.", "NAMES", listed=True)
]
Quotes = Annotated[bool | None, Flag("Whether quotation marks enclose a file's cells, or are just text.")]
Words = Annotated[str | None, Flag("The column that lists each text's words, to mark each.", "COLUMN")]
Tags = Annotated[
    Names | None,
    Flag("The columns with a label for each word. Default: all that fit.", "COLUMNS", listed=True),
]
Spans = Annotated[str | None, Flag("The column that lists spans of characters with their labels.", "COLUMN")]
TextColumn = Annotated[str | None, Flag("The column with the text. Default: prompt, text or messages.")]
NewChat = Annotated[bool | None, Flag("Apply the chat template to new text. Default: as the run does.")]
ChatKwargs = Annotated[Mapping[str, Any] | str | None, Flag("The chat template's options.", "JSON")]
System = Annotated[str | None, Flag("A system message for every prompt.")]

OtherModel = Annotated[
    bool, Flag("Apply what was made on another model, such as this one before fine-tuning.")
]
Subspace = Annotated[Any, Flag("Keep to a subspace that align saved.", "ID[:RANK]")]
EditedSites = Annotated[Names | None, Flag("The sites to try. Default: resid_post.", "SITES", listed=True)]
Edited = Annotated[int, Flag("How many examples to edit.", "N")]
Inputs = Annotated[Names | None, Flag("The labels that state the input.", "LABELS", listed=True)]
Group = Annotated[str | None, Flag("Keep each value of this label together.", "LABEL")]
Untrained = Annotated[str | None, Flag("The untrained run. Default: one that matches.", "NAME")]
Donor = Annotated[str | None, Flag("A label that names each example's source.", "LABEL[=KEY]")]
Corrupted = Annotated[
    str | None, Flag("The label with each example's corrupted prompt, or that example's id.", "LABEL[=KEY]")
]
Counterfactual = Annotated[str | None, Flag("The answer under the source's value.", "LABEL")]

MovedModel = Annotated[Any, Flag("Where the run's model is now, if it has moved.", saved=False)]
Device = Annotated[
    str | None, Flag("cuda, cuda:1, mps or cpu. Default: the first that is available.", saved=False)
]
Trust = Annotated[bool, Flag("Let the model's repo run its own code.", saved=False)]
Revision = Annotated[str | None, Flag("A branch, tag or commit of the repo being read.")]
Dtype = Annotated[
    str | None, Flag("float32, bfloat16 or float16. Default: the checkpoint's, if it runs well.")
]
NewRun = Annotated[str | None, Flag("The run's name. Default: from the model and the task.", "NAME")]
Shots = Annotated[int | None, Flag("Put this many worked examples before each prompt.", "K")]
Bos = Annotated[bool | None, Flag("Start with BOS or not. Default: as the tokenizer does.")]

Location = str | os.PathLike[str]
OutStore = Annotated[Location, Flag("The store to create or add to.", "STORE", saved=False)]
Repo = Annotated[str, Flag("user/name on the Hub, or s3://bucket/path.", positional=True)]
ReportFile = Annotated[
    Location | None, Flag("Where to write the report. Default: beside the store.", "FILE", saved=False)
]

Preset = Annotated[str, Flag("quick, or paper for the paper's settings.")]
Depths = Annotated[Numbers, Flag("The numbers of layers in the grid.", "RANGES")]
Widths = Annotated[Numbers, Flag("The widths in the grid.", "RANGES")]
Seeds = Annotated[Numbers, Flag("A model is trained for each of these seeds.", "RANGES")]
Steps = Annotated[int | None, Flag("Train for this many steps instead of the preset's.")]
