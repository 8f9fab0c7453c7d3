"""Which results answer the same question, and which questions a report leads with."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ...analyze.common.result import Result
from ...analyze.common.sentences import scope
from ...schemas.findings import Finding, Support

MANNER = (
    *(
        "where",
        "layers",
        "sites",
        "site",
        "heads",
        "cv",
        "test_where",
        "group",
        "by",
        "seed",
        "sample",
        "controls",
    ),
    *("top_k", "exact", "method", "points", "prompt", "example", "neighbors", "components", "steps"),
)
"""Results that differ only in these parameters ask the same question."""


@dataclass(frozen=True)
class Question:
    """One question, with each result that asks it. The first speaks for them."""

    results: list[Result]
    findings: list[Finding | None]
    """Those that have a headline, and are not outdated."""

    @property
    def lead(self) -> Result:
        return self.results[0]

    @property
    def finding(self) -> Finding | None:
        return self.findings[0]

    @property
    def subject(self) -> str:
        about = self.lead.about and self.lead.params[self.lead.about]
        return f"{self.lead.title}: {about}" if about else self.lead.title

    def remarks(self) -> list[str]:
        """What a reader of the conclusion alone has to know."""
        remarks, where = [], self.lead.params.get("where")
        if where:
            some = (
                "the prompts that the model answers correctly"
                if where == "correct"
                else f"the samples where `{where}`"
            )
            remarks.append(f"On {some}.")
        if corrupted := self.lead.params.get("corrupted") or self.lead.params.get("pairs"):
            remarks.append(f"The other prompt of each pair is in `{corrupted}`.")
        others = [pair for pair in zip(self.results[1:], self.findings[1:], strict=True) if pair[1]]
        if self.finding and others:
            differing = [
                (result, each) for result, each in others if each and each.support != self.finding.support
            ]
            outcome = f"another outcome in {len(differing)}" if differing else "the same kind of outcome"
            remarks.append(
                f"Asked in {len(others)} other way{'s' if len(others) > 1 else ''}, with {outcome}."
            )
            for result, each in differing[:2]:
                remarks.append(f"In one{scope(result.params)}: {each.headline}")
        return remarks


def _rigour(result: Result) -> tuple[bool, ...]:
    """Lower is better. It looks at the design alone, since to lead with the best score would flatter."""
    params = result.params
    return (
        result.outdated,
        params.get("cv") == "random",
        params.get("where") not in (None, "correct"),
        result.kind == "probe" and bool(params.get("by")),
        bool(params.get("test_where")),
    )


def _for_a_card(result: Result) -> Finding | None:
    return None if result.outdated or not (result.finding and result.finding.headline) else result.finding


def questions_of(results: Sequence[Result]) -> list[Question]:
    """Strongest evidence first. Among equal designs, the result with the most lines leads."""
    alike: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        question = {
            name: value
            for name, value in result.params.items()
            if name not in MANNER and value is not None and value is not False
        }
        alike[json.dumps([result.saved[0].record.run, result.title, question], sort_keys=True)].append(result)
    found = []
    for group in alike.values():
        if len(group) > 1:
            group.sort(key=lambda each: (_rigour(each), -each.table.height))
        found.append(Question(group, list(map(_for_a_card, group))))
    return sorted(
        found,
        key=lambda each: (each.finding.support.rank if each.finding else len(Support), each.lead.order),
    )
