"""Numbered SQL files that build a store. A store's format is the number of the last one applied to it."""
