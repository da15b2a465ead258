"""Finds where a chat's messages and tools lie in its rendered prompt."""

import functools
from bisect import bisect_right
from dataclasses import dataclass, replace

from radixserve.prefix import common_tokens
from radixserve.server.text.chat import Chat, Tool
from radixserve.server.text.conversation import normalize_messages
from radixserve.server.text.tokenizer import Tokenizer

PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"


def common_prefix_length(a: str, b: str) -> int:
    """Count the characters that `a` and `b` have in common at their start."""
    # In UTF-32 each character takes four bytes, as a token id does.
    return common_tokens(*(each.encode("utf-32-le", "surrogatepass") for each in (a, b)))


@dataclass(frozen=True)
class ChatOffsets:
    """Character offsets into `text`, which is the rendering of `chat`.

    Only the template knows where it puts things. So each method inserts a placeholder into a copy of the
    chat, renders the copy, and finds the first character that differs from `text`.
    """

    tokenizer: Tokenizer
    chat: Chat
    text: str

    @functools.cached_property
    def token_ends(self) -> list[int]:
        """The offset after each token of `text`."""
        return self.tokenizer.token_ends(self.text, add_special_tokens=False)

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
        return common_prefix_length(self.text, self.tokenizer.template.render(other))
