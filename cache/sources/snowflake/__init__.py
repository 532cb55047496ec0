"""Snowflake as a source, through its Python connector."""
