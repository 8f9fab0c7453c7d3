"""Parquet tables, and the DuckDB database built from them. Users reach it through `Store.sql`."""

__all__: list[str] = []
