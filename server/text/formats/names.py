"""The values of --tool-call-parser and --reasoning-parser, SGLang's among them, and the format of each."""

CALL_PARSERS = {
    **dict.fromkeys(["qwen", "qwen25", "hermes"], "qwen"),
    "qwen3_coder": "qwen3_coder",
    "llama3": "llama3",
    "pythonic": "pythonic",
    "gpt-oss": "gpt-oss",
}
REASONING_PARSERS = {
    **dict.fromkeys(["qwen3", "qwen3-thinking", "deepseek-r1"], "think"),
    "gpt-oss": "gpt-oss",
}
