"""What some SQL refers to, by DuckDB's own parser."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import Any

import duckdb

from .database import quote_name

Node = dict[str, Any]
CONDITIONS = ("where_clause", "having", "qualify")
NO_FILES = ("range", "generate_series", "unnest", "repeat", "json_each", "json_tree")
"""The table functions whose text names no file."""


@dataclass
class Parsed:
    """Names are in lower case."""

    columns: set[str] = field(default_factory=set)
    every_column: bool = False
    """Whether it also takes columns that it does not name, as `*` does."""
    tables: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    runs: set[str] = field(default_factory=set)
    """Those that a condition on `run` names."""
    any_run: bool = False
    """Whether it chooses runs in some other way, such as `run like 'gpt%'`."""
    silent_on_runs: set[str] = field(default_factory=set)
    """The tables of any subquery that neither chooses runs nor passes `run` on."""


@lru_cache(256)
def parse(query: str) -> Parsed:
    """SQL that the parser cannot lay out, such as `pivot`, is taken to refer to each of its words."""
    with duckdb.connect() as connection:
        tree = json.loads(connection.execute("select json_serialize_sql(?)", [query]).fetchall()[0][0])
    if tree["error"]:
        words, texts = set(re.findall(r"\w+", query.lower())), set(re.findall(r"'([^']*)'", query))
        files = {text for text in texts if re.search(r"[/\\].*\.\w+$", text)}
        return Parsed(words, True, words, texts, files, texts)
    found, nodes = Parsed(), list(_nodes(tree))
    aliases = {node[key].lower() for node in nodes if _is_table(node) for key in ("table_name", "alias")}
    for node in nodes:
        if node.get("class") == "COLUMN_REF":
            found.columns |= set(map(str.lower, node["column_names"]))
            found.every_column |= node["column_names"][-1].lower() in {*aliases, "_samples"}  # a whole row
        elif _is_table(node):
            name = node["table_name"]
            found.files.add(name) if re.search(r"[./\\]", name) else found.tables.add(name.lower())
        elif node.get("type") == "TABLE_FUNCTION" and node["function"]["function_name"] not in NO_FILES:
            found.files |= {text for text in _texts(node) if re.search(r"[/\\]\w|\w\.\w", text)}
        elif node.get("type") == "SELECT_NODE":
            _add_runs(found, node)
        found.columns |= set(map(str.lower, node.get("using_columns", ())))
        found.every_column |= (
            node.get("class") in ("STAR", "POSITIONAL_REFERENCE") or node.get("ref_type") == "NATURAL"
        )
    found.texts = _texts(tree)
    return found


def parse_either(sql: str) -> Parsed:
    """Of a whole query, or of some expressions."""
    return parse(sql if is_query(sql) else f"select {sql}")


def _nodes(tree: Any, into_subqueries: bool = True) -> Iterator[Node]:
    if isinstance(tree, dict):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        if into_subqueries or not (isinstance(child, dict) and child.get("type") == "SELECT_NODE"):
            yield from _nodes(child, into_subqueries)


def _is_table(node: Node) -> bool:
    return node.get("type") == "BASE_TABLE"


def _is_run(node: Node) -> bool:
    return node.get("class") == "COLUMN_REF" and node["column_names"][-1].lower() == "run"


def _texts(tree: Any) -> set[str]:
    """DuckDB 2 keeps a constant as a `literal`, and DuckDB 1 as a `value`."""
    constants = [node for node in _nodes(tree) if node.get("class") == "CONSTANT"]
    values = [
        each["literal"].get("text") if "literal" in each else each["value"].get("value") for each in constants
    ]
    return {value for value in values if isinstance(value, str)}


def _add_runs(found: Parsed, select: Node) -> None:
    sources = list(_nodes(select["from_table"], False))
    conditions = [select.get(key) for key in CONDITIONS] + [node.get("condition") for node in sources]
    for condition in filter(None, conditions):
        _add_choice(found, condition)
    speaks = any(map(_is_run, _nodes([*conditions, select["select_list"]], False)))
    if not (speaks or any(each["class"] == "STAR" for each in select["select_list"])):
        found.silent_on_runs |= {node["table_name"].lower() for node in sources if _is_table(node)}


def _add_choice(found: Parsed, condition: Node) -> None:
    if condition["class"] == "CONJUNCTION":
        for child in condition["children"]:
            _add_choice(found, child)
    elif any(map(_is_run, _nodes(condition, False))):
        sides = condition.get("children") or [condition.get("left"), condition.get("right")]
        plain = all(each and (_is_run(each) or each.get("class") == "CONSTANT") for each in sides)
        if plain and condition["type"] in ("COMPARE_EQUAL", "COMPARE_IN"):
            found.runs |= _texts(condition)
        else:
            found.any_run = True


def with_names_quoted(sql: str, columns: Collection[str], as_query: str = "{}") -> str:
    """SQL in which a column such as `window` or `order` may stand bare, though DuckDB reserves the word."""
    if _parses(as_query.format(sql)):
        return sql
    data, names = sql.encode(), set(map(str.lower, columns))
    for start, kind in reversed(duckdb.tokenize(sql)):
        word = re.match(rb"(\w+)\b(?!\s*(\(|by\b|\w+\s+as\s*\())", data[start:], re.IGNORECASE)
        if kind == duckdb.token_type.keyword and word and word[1].decode().lower() in names:
            data = data[:start] + quote_name(word[1].decode()).encode() + data[start + len(word[1]) :]
    return data.decode() if _parses(as_query.format(data.decode())) else sql


@lru_cache(256)
def _parses(query: str) -> bool:
    with duckdb.connect() as connection:
        try:
            connection.extract_statements(query)
        except duckdb.Error:
            return False
    return True


def without_paths(sql: str) -> str:
    """With each file that it reads named without its folders."""
    if re.search(r"[/\\]", sql):
        for path in parse_either(sql).files:
            for spelled in {path, path.replace("'", "''")}:
                sql = sql.replace(spelled, PureWindowsPath(spelled).name)
    return sql


def is_query(sql: str) -> bool:
    """As against some expressions, of which the first may be a subquery."""
    starts = re.match(r"[\s(]*(select|with|from)\b", sql, re.IGNORECASE)
    return bool(starts) and ("(" not in starts[0] or _parses(sql) or not _parses(f"select {sql}"))
