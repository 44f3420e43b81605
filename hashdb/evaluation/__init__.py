"""Replays chunks as rounds and scores the rankings. It sits above the store, and nothing else imports it."""

from hashdb.evaluation.run import evaluate

__all__ = ["evaluate"]
