import re

import polars as pl

from midstream.extract import extract
from midstream.tasks.ioi import IndirectObjects


def test_marks_partners_and_counterfactuals_agree_with_the_text(llama, tmp_path):
    run = extract(llama, out=tmp_path / "s", task="ioi", sample=30, layers=0, predict=False).run()
    rows = {row["example_id"]: row for row in run.examples.to_dicts()}
    assert run.examples["prompt"].n_unique() == 30 and run.examples["io"].count() == 20
    for row in rows.values():
        names = re.findall(r"(?<= )[A-Z]\w+", row["prompt"])
        if row["io"] is None:
            clean = rows[row["clean"]]["prompt"]
            assert len(set(names)) == 3 and not set(names) & set(clean.split())
            assert re.sub(r" [A-Z]\w+", "", clean) == re.sub(r" [A-Z]\w+", "", row["prompt"])
            continue
        assert (names.count(row["io"]), names.count(row["s"])) == (1, 2) and row["answer"] == row["io"]
        partner = rows[row["partner"]]
        assert (partner["io"], partner["s"], partner["partner"]) == (row["s"], row["io"], row["example_id"])
        assert IndirectObjects.counterfactual("io_place", row, partner["io_place"]) == partner["answer"]

        tokens = run.tokens.filter(example_id=row["example_id"])["token"]
        marks = run.marks.filter(pl.col("mark") != "last", example_id=row["example_id"])
        ends = {mark: "".join(tokens[: place + 1]) for mark, place in marks["mark", "position"].rows()}
        assert ends["io"].endswith(row["io"]) and ends["s1"].endswith(row["s"])
        assert ends["s2"].endswith(f", {row['s']}") and "," not in ends["s1"]
