"""The commands: each is a public function, and a way to print what it returns."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from ..system.terminal import printable, say
from .output import print_records, print_table

Flags = dict[str, Any]


def _result(result: Any, flags: Flags) -> None:
    frames = result.displays() if flags["format"] == "table" else [result.table]
    for index, frame in enumerate(frames):
        if index:
            print()
        print_table(frame, flags["format"])
    if flags["format"] == "table" and sys.stdout.isatty() and (text := result.highlighted()):
        from rich.console import Console

        Console().print("", text, sep="\n")
    if sentence := result.sentence():
        say(printable(sentence))
    message = "Saved as " + ", ".join(each.record.id for each in result.saved)
    if flags["chart"]:
        result.save_chart(flags["chart"])
        message += f"; the chart is {flags['chart']}"
    say(message)


def _table(frame: Any, flags: Flags) -> None:
    print_table(frame, flags["format"])


def _records(frame: Any, flags: Flags) -> None:
    if flags["format"] == "table":
        print_records(frame)
    else:
        print_table(frame, flags["format"])


def _pushed(files: Any, flags: Flags) -> None:
    if flags["dry_run"] or flags["format"] != "table":
        print_table(files, flags["format"])


def _grid(result: Any, flags: Flags) -> None:
    print_table(result.displays()[0] if flags["format"] == "table" else result.table, flags["format"])


@dataclass(frozen=True)
class Command:
    name: str
    folder: str
    summary: str
    show: Callable[[Any, Flags], None] = lambda returned, flags: None
    extras: tuple[str, ...] = ()
    """Flags of the command line alone, about printing and where results are kept."""

    @property
    def function(self) -> Callable[..., Any]:
        folder = import_module(f"..{self.folder}", __package__)
        return getattr(folder, self.name.replace(" ", "_").replace("-", "_"))


def _analysis(name: str, folder: str, summary: str) -> Command:
    return Command(name, folder, summary, _result, ("chart", "results", "format"))


_QUERY = ("results", "format")
COMMANDS = [
    Command("extract", "extract", "Run a model over a task, and save every layer into a store."),
    Command(
        "train", "extract", "Train a grid of toy transformers on linear regression.", _table, ("format",)
    ),
    Command("info", "store", "Describe each run of a store.", _records, _QUERY),
    Command("sql", "store", "Query a store's catalog.", _table, _QUERY),
    Command("verify", "store", "Check every file of a store against its checksum.", _table, _QUERY),
    Command("label", "store", "Add labels or marks to a run, without the model.", _table, _QUERY),
    Command("rescore", "extract", "Renew a run's answers, and keep its activations.", _table, _QUERY),
    _analysis("lens", "analyze", "Decode each layer with the logit lens."),
    _analysis("tune-lens", "analyze", "Train a tuned lens from the store alone."),
    _analysis("probe", "analyze", "Read a label from each layer with a probe."),
    _analysis("apply-probe", "intervene", "Apply a saved probe to other examples, another run or new text."),
    _analysis("transfer", "analyze", "Train a probe on each set, and test it on the others."),
    _analysis("pca", "analyze", "Draw sites on their principal components."),
    _analysis("umap", "analyze", "Draw sites in two dimensions."),
    _analysis("attribute", "analyze", "Split a logit among the heads and MLPs that write it."),
    _analysis("attention", "analyze", "Measure or draw where each head attends."),
    _analysis("swap", "intervene", "Swap dimensions between two marks until the answer changes."),
    _analysis("patch", "intervene", "Patch one example's activations into another."),
    _analysis("ablate", "intervene", "Knock out heads or neurons, beside random sets of them."),
    _analysis("direction", "intervene", "Measure a direction to steer with, from contrast pairs."),
    _analysis(
        "steer", "intervene", "Set a label, add a direction or ablate, and see the answer or the text."
    ),
    _analysis("align", "intervene", "Learn the subspace whose interchange gives the counterfactual."),
    _analysis("erase", "intervene", "Erase a label from a site, and see what is left."),
    _analysis("evidence", "studies", "Test whether the model uses a quantity."),
    Command(
        "report",
        "studies",
        "Write one page with every analysis of a store.",
        lambda path, _: print(path),
        ("results",),
    ),
    Command("push", "store", "Publish a store on the Hugging Face Hub or on S3.", _pushed, _QUERY),
    Command("pull", "store", "Download a published store, or part of one.", lambda store, _: print(store)),
    Command("restore", "extract", "Rebuild a downloaded run's readout from its model."),
    Command(
        "export",
        "store",
        "Write sites with their labels, for other tools.",
        lambda _, flags: print(flags["out"]),
        ("results",),
    ),
    Command(
        "study precedence", "studies", "Operator precedence in a language model.", lambda path, _: print(path)
    ),
    Command(
        "study regression", "studies", "Linear regression in a grid of toy transformers.", _grid, ("format",)
    ),
]
