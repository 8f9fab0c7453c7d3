"""`--help`: the commands by their job, and each command's flags with the usual ones first."""

import re
from collections.abc import Sequence
from typing import Any

from typer.core import TyperCommand, TyperGroup

JOBS = {
    "Run the model once": ("extract", "label", "rescore", "jacobian-lens"),
    "Find where a label is, with no model": ("probe", "transfer", "lens", "tune-lens", "pca", "umap"),
    "Look at features, or at two models": ("features", "compare"),
    "Test whether the model uses it": ("evidence", "align", "erase"),
    "Find the heads and MLPs": ("attribute", "attention", "patch", "ablate", "circuit"),
    "Change or watch what it says": ("direction", "steer", "swap", "apply-probe"),
    "Read the results": ("report", "info", "sql"),
    "Share a store": ("push", "pull", "export", "verify", "restore"),
    "Reproduce a paper": ("study", "precedence", "regression", "train"),
}
EXAMPLES = {
    "extract": (
        "--model openai-community/gpt2 --prompts mine.csv --answer-column answer --out store.zarr",
        "--model MODEL --prompts facts.csv --template '{country} has the capital' --mark end=country --dry-run",
        "--model openai-community/gpt2 --task ioi --sample 90 --layers 6-11 --out ioi.zarr",
        "--model MODEL --dataset NAME --description 'Film reviews' --at last --out store.zarr",
    ),
    "label": (
        "store.zarr --sql 'a + b as total'",
        "store.zarr --from more.csv --key country",
        "store.zarr --description 'Each prompt ends where a verb must agree with its subject.'",
    ),
    "rescore": ("store.zarr --against wrong",),
    "probe": (
        "store.zarr --target number --at last --group noun --chart probe.html",
        "store.zarr --target truth --layers 10-20 --where \"topic = 'capitals'\" --test-where negated",
        "store.zarr --target harmful --pool mean,attention --fpr 0.01 --out probe.safetensors",
    ),
    "transfer": ("store.zarr --target truth --across topic --at last --group subject --chart transfer.html",),
    "lens": (
        "store.zarr --target answer --against wrong --chart lens.html",
        "store.zarr --example 7 --at all",
    ),
    "tune-lens": ("text.zarr --layers 0-10",),
    "jacobian-lens": ("text.zarr --sample 100",),
    "features": (
        "store.zarr --sae FOLDER --name sae8",
        "store.zarr --features 12,40",
        "store.zarr --target number --at subject --chart features.html",
    ),
    "compare": ("store.zarr --run base,chat --chart compare.html", "store.zarr --run small,large --at last"),
    "pca": ("store.zarr --color truth --at last --layers 6 --chart pca.html",),
    "umap": ("store.zarr --color truth --at last --layers 6 --chart umap.html",),
    "evidence": ("store.zarr --target number --group noun --chart evidence.html",),
    "align": ("store.zarr --target number --at subject --layers 2-4 --rank 1",),
    "erase": ("store.zarr --target number --at subject --layers 3",),
    "attribute": ("ioi.zarr --target io --against s --chart attribution.html",),
    "attention": ("ioi.zarr --at last --to io", "ioi.zarr --example 7 --heads 9.6,9.9 --chart patterns.html"),
    "patch": (
        "store.zarr --corrupted corrupt --against wrong --at subject,last --chart patch.html",
        "ioi.zarr --corrupted partner --sites z --at all --method gradient",
    ),
    "ablate": (
        "ioi.zarr --heads 9.6,9.9 --against s --at last",
        "store.zarr --mlps 8-11 --keep --corrupted corrupt",
    ),
    "circuit": (
        "ioi.zarr --corrupted partner --against s --chart circuit.html",
        "store.zarr --corrupted corrupt --edges 325 --out circuit.json",
        "store.zarr --run other --corrupted corrupt --circuit circuit-1a2b3c4d5e6f",
    ),
    "direction": ("store.zarr --target sentiment --group pair --out mood.safetensors",),
    "steer": (
        "store.zarr --layer 14 --direction sentiment --strengths -1,1 --prompt 'Today was'",
        "store.zarr --layer 14 --direction truth --watch True",
    ),
    "swap": ("store.zarr --prompt '3 + 4 * 5 = ' --at op1,op2 --layer 0",),
    "apply-probe": (
        "store.zarr --probe probe-1a2b3c4d5e6f --run other",
        "store.zarr --probe probe-1a2b3c4d5e6f --prompt 'Dinner was cold.'",
    ),
    "report": ("store.zarr --out report.html",),
    "info": ("store.zarr",),
    "sql": ("store.zarr 'select prompt, prediction from examples where not correct' --format csv",),
    "push": ("store.zarr me/activations --dry-run",),
    "pull": ("me/activations --out store.zarr --layers 12",),
    "export": ("store.zarr --out acts.parquet --at last --layers 12",),
    "verify": ("store.zarr",),
    "restore": ("store.zarr",),
    "precedence": ("--model HuggingFaceTB/SmolLM2-135M-Instruct --sample 1000 --out arithmetic.zarr",),
    "regression": ("--out toys.zarr --depths 1,2 --widths 4,8",),
    "train": ("--out toys --depths 1,2 --widths 4,8",),
}
"""The flags that they use are a command's usual ones."""
USUAL, OTHERS = "Usual options", "Other options"
TOPICS = {
    "Which samples and sites": "run at where sample layers layer sites site heads head neurons group",
    "Answers and metrics": "metric answer against choices join predict answer_pattern",
    "Reading a file": "dataset split config text_column fill columns quotes decimal encoding words tags spans window "
    "truncate skip_bad",
    "Chat": "chat chat_kwargs system prefix shots bos",
    "Generating": "generate max_new_tokens on temperature top_p samples batch_size mean_over",
    OTHERS: "",
    "The model": "model revision device device_map offload dtype trust_remote_code random_init other_model",
    "Output": "chart full format results recompute help",
}


def sections(name: str, params: Sequence[Any]) -> dict[str, list[Any]]:
    """A command's arguments and flags, under their headings."""
    usual = set(re.findall(r"--[a-z-]+", " ".join(EXAMPLES[name])))
    found: dict[str, list[Any]] = {title: [] for title in ("Arguments", USUAL, *TOPICS)}
    for param in params:
        if param.param_type_name == "argument":
            title = "Arguments"
        elif usual & set(param.opts):
            title = USUAL
        else:
            title = next((title for title, names in TOPICS.items() if param.name in names.split()), OTHERS)
        found[title].append(param)
    return {title: own for title, own in found.items() if own}


class Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for job, names in JOBS.items():
            if rows := [(name, self.commands[name].help or "") for name in names if name in self.commands]:
                with formatter.section(job):
                    formatter.write_dl([(name.ljust(13), summary) for name, summary in rows])


class Flags(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for example in EXAMPLES[self.name or ""]:
                formatter.write(f"  {ctx.command_path} {example}\n")  # unbroken, to be copied
        for title, params in sections(self.name or "", self.get_params(ctx)).items():
            with formatter.section(title):
                formatter.write_dl([each.get_help_record(ctx) for each in params])
