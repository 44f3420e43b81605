"""A store as a whole: opening, describing, verifying and exporting it."""
