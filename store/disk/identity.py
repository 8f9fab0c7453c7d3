"""What tells one run from another: its settings, and its model's config and behaviour."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ...schemas.manifest import Manifest, Settings, Signature
from ...system.atomic import digest_json

OTHER_BEHAVIOUR = "computes something else (a hook, an adapter's scale, or other code)"
DIFFERENCES = {
    "weights": "other weights",
    "examples": "other examples or tokens (--sample, --shots, --bos, --generate, the prompts)",
    "dtype": "another --dtype",
    "layers": "other --layers",
    "at": "another --at",
    "predict": "another --predict",
    "sites": "other --sites",
}


@dataclass(frozen=True)
class Identity:
    settings: Settings
    config: dict[str, Any]
    signature: Signature | None
    alterable: bool = False
    """Whether the model has been in a user's hands, or runs its own code, so that its files do not decide it."""
    unlike: Collection[str] = ()
    """The ids of runs whose stored rows the model has been found not to give."""

    @classmethod
    def of(cls, manifest: Manifest) -> "Identity":
        return cls(manifest.settings, manifest.model.config, manifest.signature)

    def digest(self) -> str:
        """The end of a new run's id. Rounding can give an alterable model another on another machine."""
        behaviour: list[Any] = []
        if signature := self.signature:
            values = [round(value, 4) + 0.0 for value in signature.values] if self.alterable else None
            behaviour = [values, signature.hooks, signature.end_tokens]
        return digest_json([self.settings.model_dump(), self.config, behaviour])[:12]

    def differences(self, manifest: Manifest) -> list[str]:
        """How a run differs from this, in words. A run of format 1 has no signature to compare."""
        found = [
            words
            for name, words in DIFFERENCES.items()
            if getattr(manifest.settings, name) != getattr(self.settings, name)
        ]
        found += [f"another {key}" for key in changed_keys(manifest.model.config, self.config)]
        if not found:
            mine, theirs = self.signature, manifest.signature
            if manifest.id in self.unlike or (mine and theirs and not theirs.matches(mine)):
                found.append(f"a model that {OTHER_BEHAVIOUR}")
            elif mine and theirs and mine.end_tokens != theirs.end_tokens:
                found.append("other tokens that end an answer")
        return found


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Where two model configs differ. A key that only one has comes from another version of transformers."""
    return [key for key in before if key in after and before[key] != after[key]]
