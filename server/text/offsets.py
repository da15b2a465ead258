"""Finds where a chat's messages and tools lie in its rendered prompt."""

from bisect import bisect_right
from dataclasses import dataclass, replace

from radixserve.server.text.chat import Chat, Tool
from radixserve.server.text.conversation import normalize_messages
from radixserve.server.text.encoder import ChatEncoder
from radixserve.server.text.renderer import ChatRenderer

PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"


def common_prefix_length(a: str, b: str) -> int:
    """Count the characters that `a` and `b` have in common at their start."""
    low, high = 0, min(len(a), len(b))
    while low < high:  # A binary search, in which each step compares half as much text as the step before.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a.startswith(b[low:middle], low) else (low, middle - 1)
    return low


@dataclass(frozen=True)
class ChatOffsets:
    """Character offsets into `text`, which is the rendering of `chat`.

    Only the template knows where it puts things. So each method inserts a placeholder into a copy of the
    chat, renders the copy, and finds the first character that differs from `text`.
    """

    renderer: ChatRenderer
    encoder: ChatEncoder
    chat: Chat
    text: str

    def tokens_before(self, offset: int) -> int:
        """Count the tokens of `text` that end at or before `offset`."""
        return self.encoder.tokens_before(self.text, offset)

    def content_offset(self, message: int, offset: int = 0) -> int:
        """Locate a character of a message's content. If the template omits it, return the text's end."""
        messages = list(self.chat.messages)
        content = normalize_messages([messages[message]], "system")[0]["content"]
        # Templates may trim leading whitespace, so the placeholder goes after it.
        offset = max(offset, len(content) - len(content.lstrip()))
        messages[message] = {
            **messages[message],
            "content": content[:offset] + PLACEHOLDER + content[offset:],
        }
        return self._first_difference(replace(self.chat, messages=messages))

    def prefix_end(self, message: int, offset: int | None) -> int:
        """Like `content_offset`, but an offset of None means the start of the next message's content."""
        if offset is not None:
            return self.content_offset(message, offset)
        return self.content_offset(message + 1) if message + 1 < len(self.chat.messages) else len(self.text)

    def tool_end(self, tool: int) -> int:
        """Locate the end of the description of the tool with this index."""
        tools = [*self.chat.tools[: tool + 1], Tool(name=PLACEHOLDER)]
        return self._first_difference(replace(self.chat, tools=tools, allowed_tools=None))

    def message_at(self, offset: int) -> int | None:
        """Return the index of the last message whose content starts at or before `offset`, if any."""
        count = bisect_right(range(len(self.chat.messages)), offset, key=self.content_offset)
        return count - 1 if count else None

    def _first_difference(self, other: Chat) -> int:
        return common_prefix_length(self.text, self.renderer.render(other))
