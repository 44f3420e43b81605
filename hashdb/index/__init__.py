"""Exact search over packed codes: weights, scans, pruning and re-ranking. No database and no files here."""
