"""Numbered steps that build a store. A store's format is the number of the last one applied to it.

Each is a SQL file, in which `${db}` is the collection's schema. A Python file of the same name runs after it, in the
same transaction.
"""
