"""Results and labels that were saved without a record of what they read. That is told from their parameters.

Where the parameters cannot show that something is unchanged, it counts as changed.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..catalog.parsing import parse_either
from ..schemas.manifest import NAME_PATTERN, Analysis, Read
from ..system.inputs import CHANGED, Inputs
from .disk.results import Saved
from .labels.added import ALL_LABELS, KIND, MARK, Added

NO_LABELS = ("run", "kind", "cv", "site", "sites", "layers", "match", "method", "mode", "prompt", "system")
"""The parameters whose words never name a label or a mark."""
RESULTS = ("probe", "direction", "subspace", "tuned")


def guess_read(record: Analysis, added: Callable[[str], Added], saved: Mapping[str, Saved]) -> Read:
    found, params = _own(record, added), record.params
    for run in other_runs(record) - {params.get("untrained")}:  # which is lent the labels
        other = added(run)
        unclear = [name for name in mentioned(params, other.digests) if not other.was_set_once(name)]
        found.add(Inputs(labels={run: {name.lower(): CHANGED for name in unclear}}))
    for name in named_results(record):
        if source := saved.get(name):
            read = source.record.read
            found.add(Inputs(**read.model_dump()) if read else _own(source.record, added))
    if str(record.summary.get("reason")).startswith("no counterfactual is known"):
        found.add(Inputs(labels={record.run: {ALL_LABELS: ""}}))
    return Read.model_validate(vars(found))


def named_results(record: Analysis) -> list[str]:
    return [str(record.params[name]).partition(":")[0] for name in RESULTS if record.params.get(name)]


def other_runs(record: Analysis) -> set[str]:
    named: list[Any] = [
        *str(record.params.get("run") or "").split(","),
        record.params.get("fit_run"),
        record.params.get("untrained"),
    ]
    for sql in (
        str(each) for each in record.params.values() if re.search(r"(?is)\bfrom\b.*\brun\b", str(each))
    ):
        named += parse_either(sql).runs
    return {str(name) for name in named if re.fullmatch(NAME_PATTERN, str(name or ""))} - {record.run}


def _own(record: Analysis, added: Callable[[str], Added]) -> Inputs:
    run, used = record.labels_of or record.run, record.labels
    records = added(run).records
    if record.kind == KIND:
        sql, number = str(record.params.get("sql") or ""), record.summary["number"]
        columns = parse_either(sql).columns if sql else set()
        then = Added([each for each in records if each.record.summary["number"] <= number])
        known = {name for each in records for name in each.record.summary["in_place_of_own"]} | set(
            then.digests
        )
        used = {name: then.digest(name) for name in known if name.lower() in columns}
    elif used is None:  # it is from before any could be added, and so used the run's own
        own = {name for each in records for name in each.record.summary["in_place_of_own"]}
        used = dict.fromkeys(mentioned(record.params, own), "")
    return Inputs({record.run: record.run_id}, {run: {name.lower(): digest for name, digest in used.items()}})


def mentioned(params: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Those of some labels and marks that the parameters name, alone or in SQL."""
    texts = [str(value) for name, value in params.items() if name not in NO_LABELS and value is not None]
    text = "\n".join(each if each.count("'") % 2 else re.sub(r"'[^']*'", "", each) for each in texts)
    return [
        name
        for name in names
        if name in texts
        or re.search(rf"(?<!\w){re.escape(name.removeprefix(MARK))}(?!\w)", text, re.IGNORECASE)
    ]


def is_renewed(record: Analysis, saved: Iterable[Saved]) -> bool:
    """Whether the same question has been answered since, by a result that knows what it read."""
    return record.kind != KIND and any(
        new.read
        and not new.summary.get("provisional")
        and (new.kind, new.version, new.run_id, new.run)
        == (record.kind, record.version, record.run_id, record.run)
        and record.asks(new.params)
        for new in (each.record for each in saved)
    )
