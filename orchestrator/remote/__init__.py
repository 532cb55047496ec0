"""A batch on another machine: its project in the store, the Ray job that runs it, and the caller that watches it."""
