"""Carry out the loop's commands: all the I/O of a batch. They decide nothing."""
