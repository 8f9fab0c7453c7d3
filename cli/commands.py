"""The commands: each is a public function, and a way to print what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from .output import print_records, print_result, print_table

Flags = dict[str, Any]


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
    return Command(name, folder, summary, print_result, ("chart", "full", "results", "format"))


_QUERY = ("results", "format")
COMMANDS = [
    Command("extract", "extract", "Run a model over prompts, and save every layer into a store."),
    Command(
        "train", "extract", "Train a grid of toy transformers on linear regression.", _table, ("format",)
    ),
    Command("info", "store", "Describe each run of a store.", _records, _QUERY),
    Command("sql", "store", "Query a store's catalog.", _table, _QUERY),
    Command("verify", "store", "Check every file of a store against its checksum.", _table, _QUERY),
    Command(
        "label", "store", "Add labels, marks or a description to a run, without the model.", _table, _QUERY
    ),
    Command("rescore", "extract", "Renew a run's answers, and keep its activations.", _table, _QUERY),
    _analysis("lens", "analyze", "Decode each layer with the logit lens."),
    _analysis("tune-lens", "analyze", "Train a tuned lens from the store alone."),
    _analysis("jacobian-lens", "intervene", "Fit a Jacobian lens with the model, for `lens` to use."),
    _analysis("probe", "analyze", "Read a label from each layer with a probe."),
    _analysis("apply-probe", "intervene", "Apply a saved probe to other examples, another run or new text."),
    _analysis("transfer", "analyze", "Train a probe on each set, and test it on the others."),
    _analysis(
        "features", "intervene", "Apply a sparse autoencoder, describe its features, or rank them by a label."
    ),
    _analysis("compare", "analyze", "Set two runs side by side: CKA by layer, and where they differ most."),
    _analysis("pca", "analyze", "Draw sites on their principal components."),
    _analysis("umap", "analyze", "Draw sites in two dimensions."),
    _analysis(
        "attribute",
        "analyze",
        "Direct logit attribution: split a logit among the heads and MLPs that write it.",
    ),
    _analysis("attention", "analyze", "Measure or draw where each head attends."),
    _analysis("swap", "intervene", "Swap dimensions between two tokens until the answer changes."),
    _analysis(
        "patch", "intervene", "Activation, path or attribution patching between clean and corrupted prompts."
    ),
    _analysis(
        "ablate", "intervene", "Knock out heads, MLPs or neurons, or keep only those, beside random sets."
    ),
    _analysis(
        "circuit", "intervene", "Find the edges that do a task by EAP-IG, and test their faithfulness."
    ),
    _analysis("direction", "intervene", "Measure a direction to steer with, from contrast pairs."),
    _analysis(
        "steer", "intervene", "Set a label, add a direction or ablate, and see the answer or the text."
    ),
    _analysis("align", "intervene", "Distributed alignment search: learn the subspace that carries a label."),
    _analysis("erase", "intervene", "Erase a label from a site with LEACE, and see what is left."),
    _analysis("evidence", "studies", "Test whether the model uses a label, and give a verdict."),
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
        "study regression",
        "studies",
        "Linear regression in a grid of toy transformers.",
        print_result,
        ("full", "format"),
    ),
]
