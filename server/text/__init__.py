"""Templates, tokenizing and stops. It imports no web library, so the offline LLM shares it."""
