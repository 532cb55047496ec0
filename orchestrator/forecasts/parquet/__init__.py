"""A Parquet data set as a target."""
