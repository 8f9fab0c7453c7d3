"""The operator-precedence study (Yugeswardeenoo et al.). Copy it for your own: all but `order_heads` is public."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from ...analyze import lens, probe, umap
from ...intervene import circuit, jacobian_lens, swap
from ...schemas import options as o
from ...schemas.options import Flag
from ...store import Run
from ...system.errors import InputError, ModelError, OutOfMemory
from ...system.terminal import hushed, say, status
from ..reports.report import report as write_report
from .precedence_heads import order_heads

ENOUGH_CORRECT = 300
PAPER_PROMPTS = ("3 + 4 * 5 = ", "2 + 3 * 3 = ", "4 + 8 / 4 = ")
EXPLORED = 40
JACOBIAN_TEXTS, WIDEST_ON_CPU = 10, 1024
OTHER_OPERAND = r"regexp_replace(prompt, '\d(\D+\d\D*)$', (b % 9 + 1) || '\1')"
"""The prompt with the next digit as its middle operand, which is always in the part to be worked out first."""
CIRCUIT: dict[str, Any] = {"corrupted": OTHER_OPERAND, "metric": "kl", "steps": 0, "controls": 19}
"""It is not refined, which would double the time on a large model."""


def study_precedence(
    model: Annotated[Any, Flag("A model on the Hub, or a local folder.")],
    *,
    out: o.OutStore,
    run: o.NewRun = None,
    sample: o.SampleOrAll = None,
    shots: o.Shots = None,
    bos: o.Bos = None,
    revision: o.Revision = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    report: o.ReportFile = None,
) -> Path:
    """Run every analysis of the paper, reusing what the store has, and return the report's path."""
    from ...extract import extract, load_model  # here, so that `report` starts without torch

    if sample is not None and sample < 50:
        raise InputError("The study needs a --sample of at least 50 prompts.")
    loaded = load_model(
        model, revision=revision, dtype=dtype, device=device, trust_remote_code=trust_remote_code
    )
    store = extract(loaded, out=out, run=run, sample=sample, shots=shots, bos=bos)
    subject = store.run()

    # The paper studies the prompts that the model answers correctly.
    n_correct = subject.examples["correct"].sum()
    where = "correct" if n_correct >= min(ENOUGH_CORRECT, subject.examples.height / 2) else None
    if where is None:
        status(
            f"Only {n_correct:,} of {subject.examples.height:,} answers are correct, too few to study alone. "
            "Using all prompts, and leaving out the swaps. Worked examples often help: try --shots 3."
        )

    with hushed():  # their cautions are in the report
        _analyse(subject, loaded, where, {"sample": sample, "shots": shots, "bos": bos})
    return write_report(store, out=report or Path(out).with_name(f"{Path(out).stem}.html"))


@contextmanager
def _optional(what: str, *refusals: type[Exception]) -> Iterator[None]:
    """A step that some models cannot take."""
    try:
        yield
    except OutOfMemory:
        raise
    except refusals as error:
        say(f"Leaving out {what}. {error}")


def _analyse(subject: Run, loaded: Any, where: str | None, options: dict[str, Any]) -> None:
    sought: dict[str, Any] = {
        "target": "intermediate",
        "against": "swapped_intermediate",
        "by": "intermediate_overlaps",
    }
    lens(subject, where=where, **sought)
    if subject.manifest.device == "cpu" and subject.width > WIDEST_ON_CPU:
        say(
            "Leaving out the Jacobian lens, which takes hours on a CPU. To add it: jacobian-lens, then lens --jacobian."
        )
    else:
        with _optional("the Jacobian lens", ModelError):
            lens(
                subject,
                where=where,
                jacobian=jacobian_lens(subject, sample=JACOBIAN_TEXTS, model=loaded),
                **sought,
            )
    ids = subject.samples(at="last", where=where)["example_id"]
    lens(
        subject,
        example=ids.sample(min(EXPLORED, len(ids)), seed=0),
        target="intermediate",
        against="answer",
        top_k=5,
    )

    # Each probe runs with the paper's random split, and with folds that keep duplicates together.
    for cv in ("random", "grouped"):
        probe(subject, target="intermediate", where=where, cv=cv)
        probe(subject, target="evaluated", at="op1,op2", layers=0, where=where, cv=cv)
    # Without parentheses, the first operator cannot know its order. With them it can.
    bracketed = " and ".join(filter(None, (where, "form <> 'a o b o c'")))
    probe(subject, target="evaluated", at="op1,op2", layers=0, where=bracketed)
    with _optional("the heads", ModelError):
        order_heads(subject, loaded, bracketed, options)
    with _optional("the circuit", ModelError, InputError):
        circuit(subject, where=where, model=loaded, **CIRCUIT)
    umap(subject, color="operator_label", at="op1,op2", layers=0, sites="resid_pre,resid_mid", where=where)

    if where is not None:
        for prompt in PAPER_PROMPTS:
            swap(subject, prompt=prompt, model=loaded)
        swap(subject, prompt=PAPER_PROMPTS[0], site="resid_mid", model=loaded)
