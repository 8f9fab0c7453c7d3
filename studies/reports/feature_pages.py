"""A page for each of some features: how often it fires, what it promotes, and its top examples."""

from collections.abc import Sequence

import polars as pl

from ...analyze.autoencoders.result import FeatureResult, in_words
from ...analyze.common.result import Result
from ...analyze.common.sentences import LEVEL
from ...schemas.sites import parse_numbers
from .page import Page

MOST_PAGES, RANKED = 24, 3


def feature_pages(page: Page, results: Sequence[Result], wanted: list[int] | None) -> None:
    """For one run's results. Unless some are `wanted`, those that other results name come first."""
    described = [each for each in results if isinstance(each, FeatureResult) and not each.outdated]
    for name in dict.fromkeys(each.params["name"] for each in described):
        own = max(
            (each for each in described if each.params["name"] == name),
            key=lambda each: each.summary["tokens"],
        )
        reasons = _named(results, name)
        features = wanted or list(dict.fromkeys([*reasons, *own.typical]))[:MOST_PAGES]
        page.heading(f"Features of {name}")
        page.text(
            "The marked token is the one that the feature fires on. Top examples suggest what a feature is about, and "
            "show neither its weaker activations nor that the model uses it. For others: `midstream "
            "report --features`.",
            "help",
        )
        examples, run = own.examples(features), own.saved[0].record.run
        for profile in own.profiles(features).to_dicts():
            number = profile["feature"]
            gist = " ".join([*reasons.get(number, []), profile["example"] or "It never fires here."])
            with page.folded(f"Feature {number}", gist, f"feature-{run}-{name}-{number}"):
                page.text(f"{in_words(profile, 10)}.")
                page.excerpts(
                    examples.filter(feature=number).select("activation", "before", "token", "after").rows()
                )


def _named(results: Sequence[Result], name: str) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for result in results:
        params, said = result.params, {}
        if result.kind == "ranking" and params["name"] == name:
            passed = result.table[:RANKED].filter(pl.col("p_value") <= LEVEL)
            said = {
                row["feature"]: f"Number {row['rank']} for `{params['target']}`." for row in passed.to_dicts()
            }
        elif params.get("features") and params.get("sites") == name:
            said = dict.fromkeys(
                parse_numbers(params["features"], "features")[:RANKED], f"Used in `{result.function_name}`."
            )
        for number, text in said.items():
            found[number] = list(dict.fromkeys([*found.get(number, []), text]))
    return found
