"""A reader for each family of files. Each takes a path, hints and a list for its notes, and yields Arrow batches."""
