"""The YAML at the top of a card, which midstream shares with the user."""

import re
from collections.abc import Mapping
from typing import Any

from ...system.errors import StoreError, first_line

FRONT = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
TAGS = ("midstream", "interpretability", "activations")


def split_card(card: str) -> tuple[str, str]:
    """Its YAML, and the text below."""
    front = FRONT.match(card)
    return (front[1], card[front.end() :]) if front else ("", card)


def write_header(earlier: str, license: str | None, paths: Mapping[str, str]) -> tuple[str, str]:
    """The `earlier` YAML with the licence, the tags and a config for each of `paths`; and that licence."""
    import yaml

    try:
        old = yaml.safe_load(earlier) or {}
        if not isinstance(old, dict):
            raise ValueError("it has no keys")
    except (yaml.YAMLError, ValueError) as error:
        raise StoreError(
            f"The YAML of the published README.md cannot be read ({first_line(error)}), and a push would "
            "lose it. Mend it there first."
        ) from None
    tags = _as_list(old.get("tags"))
    new = {
        "license": license or old.get("license") or "other",
        "tags": tags + [tag for tag in TAGS if tag not in tags],
        "configs": _configs(_as_list(old.get("configs")), paths),
    }
    named = ", ".join(map(str, _as_list(new["license"])))
    changed = {key: value for key, value in new.items() if value != old.get(key)}
    if not changed:
        return earlier, named
    # Nodes keep their spelling. As values, `language: no` would come back as false, and 1.10 as 1.1.
    header = yaml.compose(yaml.safe_dump(changed, sort_keys=False), yaml.SafeLoader)
    own = yaml.compose(earlier, yaml.SafeLoader).value if old else []
    header.value = [pair for pair in own if pair[0].value not in changed] + header.value
    return yaml.serialize(header, allow_unicode=True), named


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _configs(earlier: list[Any], paths: Mapping[str, str]) -> list[dict[str, Any]]:
    """The user's configs stay, and so does what they added to ours, or chose as the default."""
    old = {str(each.get("config_name")): each for each in earlier if isinstance(each, dict)}
    configs = [
        old.get(name, {}) | {"config_name": name, "data_files": [{"split": "train", "path": path}]}
        for name, path in paths.items()
    ]
    configs += [each for name, each in old.items() if name not in paths and not _is_generated(name, each)]
    if not any(each.get("default") for each in configs):
        configs[0]["default"] = True
    return configs


def _is_generated(name: str, config: dict[str, Any]) -> bool:
    match config.get("data_files"):
        case [{"split": "train", "path": str(path)}]:
            table = re.escape(name.rpartition(".")[2])
            return bool(re.fullmatch(rf"(catalog/([^/]+\.)?|runs/[^/]+/[^/]+/tables/){table}\.parquet", path))
    return False
