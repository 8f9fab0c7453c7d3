"""`restore`: rebuild the readout of a run that was published without it."""

from ..schemas import options as o
from ..store.readout import READOUT
from ..store.runs import Run
from ..system.atomic import digest, write_bytes
from ..system.errors import ModelError


def restore(run: Run, *, model: o.MovedModel = None, trust_remote_code: o.Trust = False) -> None:
    """Copy the readout out of the run's model. It must have the checksum that the run recorded."""
    from safetensors.numpy import save

    from .engine.editor import find_source, load_subject
    from .model.precision import inference
    from .model.readouts import copy_readout

    if not run.folder.is_whole(READOUT, run.manifest.files[READOUT]):
        subject = load_subject(run, find_source(run, model, trust_remote_code), "cpu")
        with inference(subject):
            content = save(copy_readout(subject).tensors)
        if digest(content) != run.manifest.files[READOUT]:
            raise ModelError(f"The model's readout is not the one that the run {run.name!r} recorded.")
        write_bytes(run.folder.path(READOUT), content)
    run.has_readout = True
