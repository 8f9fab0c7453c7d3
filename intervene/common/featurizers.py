"""An autoencoder's features as a site to read and edit. What the autoencoder leaves out is carried past unchanged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from ...schemas.edits import Edit
from ...schemas.sites import Site
from ...store.runs import Run
from ...system.errors import InputError

if TYPE_CHECKING:
    from ...analyze.autoencoders.autoencoder import Autoencoder


@dataclass(frozen=True)
class Featurizer:
    autoencoder: "Autoencoder"
    reads: Site
    writes: Site

    @classmethod
    def of(cls, run: Run, name: str) -> Self:
        from ...analyze.autoencoders.encoding import autoencoder_of, made_by

        about = made_by(added := run.added_site(name))
        return cls(autoencoder_of(run, added), Site(*about.reads), Site(*about.writes))

    def features(self, inputs: np.ndarray) -> np.ndarray:
        return self.autoencoder.encode(inputs).toarray()

    def slopes(self, inputs: np.ndarray, of_output: np.ndarray) -> np.ndarray:
        """A gradient in the features, from one in the site that they write."""
        return (of_output * self.autoencoder.scales(inputs)) @ self.autoencoder.decoder.T

    def lowered(self, edit: Edit, inputs: np.ndarray, features: np.ndarray) -> Edit:
        """A placed edit of features, as what it adds to the model's own site. The arrays are the unedited prompt's."""
        if edit.operation not in ("set", "add"):
            raise InputError(f"The features of {edit.site} can be edited only by the operations set and add.")
        chosen = np.arange(features.shape[1]) if edit.dimensions is None else np.asarray(edit.dimensions, int)
        old = features[edit.positions][:, chosen]
        change = np.asarray(edit.values)[..., chosen] - old * (edit.operation == "set")
        moved = change.any(0)
        added = (
            change[:, moved]
            @ self.autoencoder.decoder[chosen[moved]]
            * self.autoencoder.scales(inputs[edit.positions])
        )
        return replace(
            edit,
            site=self.writes.name,
            layer=self.writes.layer,
            operation="add",
            values=added,
            dimensions=None,
        )


def require_first(edits: Sequence[Edit], featurizer: Featurizer, name: str) -> None:
    """Features are read with no edit, so no other may come before them."""
    others = [Site(each.site, each.layer) for each in edits if each.site != name]
    if any(each.is_added or each.array.order <= featurizer.reads.array.order for each in others):
        raise InputError(
            f"Beside an edit of {name}, a condition can edit only later sites of the model's own."
        )
