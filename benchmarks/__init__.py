"""The commands that make the figures in the docs: python -m benchmarks COMMAND DATA WORK."""

COMMANDS = "search", "codes", "loading", "writes", "sql", "server", "spark", "crashes", "accuracy", "labels", "papers"
