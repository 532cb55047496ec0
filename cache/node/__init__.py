"""What lies on a node: the cache of snapshots and prepared values, and the `Data` and `Model` that read them."""
