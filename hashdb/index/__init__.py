"""The index: its folder and segments, and the searches over them by codes, sketches and terms. No database here."""
