"""What a user has written about a run. It is saved like a label, so the run's own files stay as they are."""

from ...schemas.manifest import Analysis
from ...system.errors import InputError
from ...system.inputs import Inputs
from ..disk.results import analysis_id, save_analysis
from .added import KIND
from .saving import VERSION
from .tables import LabelledRun

LONGEST = 4000


def require_description(text: str | None) -> None:
    if text is not None and not (isinstance(text, str) and len(text) <= LONGEST):
        raise InputError(f"--description must be text of at most {LONGEST:,} characters.")


def describe(run: LabelledRun, text: str) -> str:
    """Save it in place of any other, and say which of added, replaced and unchanged that was."""
    require_description(text)
    added, text = run.store.added_to(run, skip_damaged=True), text.encode(errors="replace").decode().strip()
    if text == added.description:
        return "unchanged"
    number = 1 + max((each.record.summary["number"] for each in added.records), default=0)
    record = Analysis(
        id=analysis_id(KIND, VERSION, run.name, run.id, [text, number]),
        kind=KIND,
        version=VERSION,
        run=run.name,
        run_id=run.id,
        params={"description": text},
        summary={"holds": {}, "tables": {}, "in_place_of_own": [], "replaces": [], "number": number},
        labels={},
    )
    save_analysis(run.store.results, record, {}, {}, Inputs({run.name: run.id}))
    return "replaced" if added.description else "added"
