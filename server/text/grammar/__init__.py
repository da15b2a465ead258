"""Builds the grammars that hold an answer to a schema, a pattern or a call. llguidance loads on first use."""
