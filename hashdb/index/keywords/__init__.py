"""Ranking by BM25, from where each term occurs in each segment. Its modules need the `keywords` extra."""
