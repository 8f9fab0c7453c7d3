"""What keeps a verdict from going further, and what could settle it."""

import polars as pl

from ...schemas.sites import format_numbers
from .inquiry import VALUE_EDIT

ACROSS, EARLIER, ANSWERING = "across questions", "from an earlier token", "at the answering position"
MANY_GROUPS = 30


def of_use(scope: str, target: str, alone: bool, few_answers: bool) -> str:
    if alone and scope == ANSWERING:
        return (
            f"There, with one question, {target} cannot be told from the answer. A second question about it, answered "
            "through the same edit, would settle that."
        )
    if alone:
        return (
            f"With one question, the edit moves all that goes with {target} in these prompts. A second question about "
            "it would narrow that."
        )
    if few_answers:
        return (
            "With so few answers, an edit that only pushes the inputs the right way is hard to rule out. A question "
            "with more would settle that."
        )
    if scope != ACROSS:
        return "It is not shown to work for a second question. More examples of one would settle that."
    return f"The edit also moves anything unlabelled that goes with {target}. A label for it would let it be tested."


def too_few(cases: int, groups: int, group: str) -> str:
    if groups < min(MANY_GROUPS, cases):
        return (
            f"Its {groups} scored groups ({group}) are too few to tell. More groups, or a finer --group, could "
            "settle it."
        )
    return f"Its {cases} cases are too few to tell. More examples, and a larger --sample, could settle it."


def left_out(tried: pl.DataFrame) -> str | None:
    """If the value edit does clearly best where it was not allowed."""
    rows = tried.filter(pl.col("n") == pl.max("n"), method=VALUE_EDIT)
    allowed = max(rows.filter(~pl.col("formed"))["merit"], default=0)
    if (better := rows.filter("formed", pl.col("merit") > max(allowed + 0.1, 0.5))).is_empty():
        return None
    parts = better.sort("merit", descending=True).partition_by("at")
    places = " and ".join(
        f"at {part['at'][0]} in layers {format_numbers(set(part['layer']))}" for part in parts
    )
    if better["donors_answer"].count():
        return (
            f"The search did best {places}, but left those sites out: another prompt's activation there brings that "
            "prompt's own answer, so an edit may just write the answer. A mark before the question could settle it."
        )
    return (
        f"The search did best {places}, but left those sites out: the answer is formed there, and an edit can just "
        "write it. An earlier mark, or a second question, could settle it."
    )


def searched(tried: pl.DataFrame, stores_all: bool) -> str:
    marks = ", ".join(each for each in tried["at"].unique(maintain_order=True) if "," not in each)
    sites, layers = ", ".join(tried["site"].unique(maintain_order=True)), format_numbers(set(tried["layer"]))
    more = "Other marks or sites (--at, --sites)" if stores_all else "A run that stores every token"
    return (
        f"The search was among {marks}, in {sites} of layers {layers}. {more} could show more, unless the model holds "
        "it in a form that no added vector sets."
    )
