import polars as pl
import pytest

from midstream.catalog.database import connect
from midstream.catalog.query import run_query
from midstream.schemas import InputError


def query(tmp_path, text, *frames):
    for index, frame in enumerate(frames):
        pl.DataFrame(frame).write_parquet(tmp_path / f"{index}.parquet")
    with connect({"examples": sorted(tmp_path.glob("*.parquet"))}) as connection:
        return run_query(connection, text, ["examples"])


def test_a_label_with_two_types_is_kept_apart_and_not_coerced(tmp_path, caplog):
    frames = {"run": ["a"], "code": [7], "same": [1]}, {"run": ["b"], "code": ["007"], "same": [2]}
    found = query(tmp_path, "select code_bigint, code_varchar, same from examples order by run", *frames)
    assert found.rows() == [(7, None, 1), (None, "007", 2)] and "code_varchar" in caplog.text


def test_odd_column_names_stay_names(tmp_path):
    name = 'a"; drop table examples; --'
    assert query(tmp_path, "from examples", {"run": ["a"], name: [1]})[name].to_list() == [1]


def test_a_sum_of_integers_is_an_integer(tmp_path):
    found = query(tmp_path, "select sum(n) as n, 2 as n from examples", {"run": ["a", "a"], "n": [1, 2]})
    assert found.row(0) == (3, 2) and found.dtypes[0] == pl.Int64


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("selec 1", "syntax"),
        ("select interval 1 day", "Cast it"),
        ("from other", "tables are: examples"),
        (" ", "empty"),
        ("delete from examples", "read-only"),
        ("select 'a'::int", "Conversion"),
    ],
)
def test_bad_sql_is_explained(text, words, tmp_path):
    with pytest.raises(InputError, match=words):
        query(tmp_path, text)
