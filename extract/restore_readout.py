"""`restore`: rebuild the readout of a run that was published without it."""

from ..schemas import options as o
from ..schemas.manifest import READOUT
from ..store.disk.layout import locked, readout_path
from ..store.disk.writers import write_readout
from ..store.runs import Run
from ..system.errors import ModelError


def restore(run: Run, *, model: o.MovedModel = None, trust_remote_code: o.Trust = False) -> None:
    """Copy the readout out of the run's model. It must have the checksum that the run recorded."""
    from .engine.run_model import model_of
    from .model.readouts import copy_readout

    root, checksum = run.folder.top, run.manifest.files[READOUT]
    if not root.is_whole(readout_path(run.manifest), checksum):
        with model_of(run, model, "cpu", trust_remote_code).running() as adapter:
            readout = copy_readout(adapter, run.manifest.sites)
        with locked(root, "runs"):
            if not write_readout(root, run.manifest, readout.write):
                raise ModelError(f"The model's readout is not the one that the run {run.name!r} recorded.")
    run.has_readout = True
