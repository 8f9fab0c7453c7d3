"""The columns that the catalog's tables always have, with their DuckDB types."""


def _columns(text: str) -> dict[str, str]:
    return dict(column.split() for column in f"run VARCHAR, {text}".split(","))


TABLES = {
    "runs": _columns(
        "run_id VARCHAR, model VARCHAR, revision VARCHAR, task VARCHAR, dtype VARCHAR, n_layers BIGINT,"
        "width BIGINT, n_examples BIGINT, n_tokens BIGINT, n_rows BIGINT, parallel BOOLEAN,"
        "random_init BOOLEAN, complete BOOLEAN, outdated VARCHAR"
    ),
    "examples": _columns(
        "example_id BIGINT, prompt VARCHAR, prediction VARCHAR, correct BOOLEAN, answer_logprob DOUBLE"
    ),
    "tokens": _columns("example_id BIGINT, position BIGINT, token_id BIGINT, token VARCHAR, row_id BIGINT"),
    "marks": _columns("example_id BIGINT, mark VARCHAR, position BIGINT"),
    "sites": _columns("site VARCHAR, layer BIGINT, path VARCHAR"),
    "analyses": _columns(
        "analysis_id VARCHAR, kind VARCHAR, params VARCHAR, summary VARCHAR, notes VARCHAR, version BIGINT,"
        "outdated VARCHAR"
    ),
    "findings": _columns(
        "analysis_id VARCHAR, kind VARCHAR, measure VARCHAR, estimate DOUBLE, ci_low DOUBLE, ci_high DOUBLE,"
        "control DOUBLE, p_value DOUBLE, passed BOOLEAN, limited_by VARCHAR, sentence VARCHAR"
    ),
    "probe_results": _columns(
        "analysis_id VARCHAR, target VARCHAR, site VARCHAR, layer BIGINT, metric VARCHAR, score DOUBLE,"
        "ci_low DOUBLE, ci_high DOUBLE, control DOUBLE, baseline DOUBLE, ceiling DOUBLE, n BIGINT,"
        "p_value DOUBLE, chance DOUBLE, baseline_kind VARCHAR, margin DOUBLE, margin_low DOUBLE, margin_high DOUBLE"
    ),
    "lens_results": _columns(
        "analysis_id VARCHAR, example_id BIGINT, site VARCHAR, layer BIGINT, rank BIGINT"
    ),
}

RUN_TABLES = ("examples", "tokens", "marks")
RESERVED = {column for table in RUN_TABLES for column in TABLES[table]} | {"mean_row"}
"""Names that a label cannot have."""
SCORED = ("prediction", "correct", "answer_logprob")
PREFERENCE = ("against_logprob", "preferred")
"""These follow them in a run that has a wrong answer to set against the right one."""


def label_name(column: str) -> str:
    """The name under which a user's column is kept."""
    clashes = column.lower() in RESERVED or column.startswith(("_", "^", "*"))
    return f"label_{column}" if clashes else column
