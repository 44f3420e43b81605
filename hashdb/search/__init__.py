"""Searches: what a request may ask, and answering it from the current snapshot."""
