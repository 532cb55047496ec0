"""A folder of Parquet and CSV files as a source, queried through DuckDB."""
