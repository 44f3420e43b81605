"""Changes to a store. Every round, whatever its source, goes through `pipeline`."""
