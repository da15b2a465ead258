"""How models write reasoning and tool calls. Each format has its parser and its grammar side by side."""
