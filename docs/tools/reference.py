"""Writes the two pages of the reference that come from the code: the commands' flags, and Python's signatures."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import typer

from midstream.cli.app import make_app
from midstream.cli.help import EXAMPLES, JOBS, sections
from midstream.store import Run, Store

REFERENCE = Path(__file__).resolve().parents[1] / "reference"
MADE = "<!-- Written by docs/tools/reference.py: change the code, and run `make docs`. -->\n"
PAGES = {
    "extract": "extract",
    "label": "labels",
    "rescore": "answers",
    **dict.fromkeys(("probe", "apply-probe"), "probes"),
    **dict.fromkeys(("lens", "tune-lens", "jacobian-lens"), "lens"),
    **dict.fromkeys(("pca", "umap"), "pictures"),
    **dict.fromkeys(("attribute", "attention"), "heads"),
    **dict.fromkeys(("patch", "ablate"), "patching"),
    "circuit": "circuits",
    **dict.fromkeys(("direction", "steer"), "steering"),
    **dict.fromkeys(("info", "sql"), "catalog"),
    **dict.fromkeys(("push", "pull", "export", "restore"), "publishing"),
    **{name: name for name in ("features", "compare", "transfer", "evidence", "align", "erase", "report")},
    **{"swap": "interventions", "verify": "format", "precedence": "../precedence"},
    **dict.fromkeys(("regression", "train"), "../regression"),
}
METHODS = {Store: ("run", "sql"), Run: ("activations", "samples", "add_labels", "add_site")}


def _flag(param: Any, context: Any) -> str:
    name, meaning = param.get_help_record(context)
    meaning = re.sub(
        r" +\[(default: .*|required)\]$", lambda each: f" {each[1][0].upper()}{each[1][1:]}.", meaning
    )
    return f"| `{name.replace('|', ',').removesuffix(' <str>')}` | {meaning} |"


def commands() -> Iterator[str]:
    program: Any = typer.main.get_command(make_app(lambda name: True))
    studies = program.commands.pop("study").commands
    yield "# Commands\n\nThis is what `--help` prints. Each command's usual flags come first."
    for job, names in JOBS.items():
        yield f"\n## {job}"
        for name in (name for name in names if name != "study"):
            command, title = (program.commands | studies)[name], "study " * (name in studies) + name
            yield f"\n### {title}\n\n{command.help} [Details]({PAGES[name]}.md).\n\n```sh"
            yield from (f"midstream {title} {example}" for example in EXAMPLES[name])
            yield "```\n\n| flag | meaning |\n|---|---|"
            yield from (
                _flag(param, typer.Context(command))
                for params in sections(name, command.params).values()
                for param in params
            )


def _entry(name: str, member: Any) -> str:
    signature = inspect.signature(member)
    bare = [
        each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"
    ]
    call = name + re.sub(r"<[^>]*>", "...", str(inspect.Signature(bare)))
    call = textwrap.fill(call, 100, subsequent_indent="    ", break_on_hyphens=False)
    doc = re.sub(r"docs/([\w/-]+)\.md", r"[Its page](../\1.md)", inspect.getdoc(member) or "")
    return f"\n### {name}\n\n```text\n{call}\n```\n\n{doc}".rstrip()


def signatures() -> Iterator[str]:
    yield (
        "# Signatures\n\nAn argument means what [its flag](commands.md) does. [The API](python.md) has the classes."
    )
    for folder in ("extract", "store", "analyze", "intervene", "studies"):
        module = import_module(f"midstream.{folder}")
        yield f"\n## midstream.{folder}"
        for name in module.__all__:
            if inspect.isfunction(member := getattr(module, name)):
                yield _entry(name, member)
            for method in METHODS.get(member, ()):
                yield _entry(f"{name}.{method}", getattr(member, method))


def pages() -> dict[Path, str]:
    return {
        REFERENCE / f"{make.__name__}.md": "\n".join([MADE, *make(), ""]) for make in (commands, signatures)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
