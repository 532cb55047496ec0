"""The Ray cluster as this process uses it: starting or joining it, and checking its nodes."""
