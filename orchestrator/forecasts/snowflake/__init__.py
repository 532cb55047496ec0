"""A Snowflake table as a target."""
