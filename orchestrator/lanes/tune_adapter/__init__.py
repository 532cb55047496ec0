"""Every use of Tune's internals. Each lane calls `controller.check` as it starts, to see that they are as expected."""
