"""Ranking by BM25, with one immutable tantivy index for each segment. Its modules need the `keywords` extra."""
