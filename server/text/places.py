"""Where a chat's parts lie in its prompt. Only the template knows, so it renders one that differs there."""

import functools
from bisect import bisect_right
from dataclasses import dataclass, replace

from radixserve.prefix import common_tokens
from radixserve.server.text.chat import Chat, Tool
from radixserve.server.text.conversation import plain_messages
from radixserve.server.text.tokenizer import Tokenizer

STAND_IN = "\N{OBJECT REPLACEMENT CHARACTER}"


def common_characters(a: str, b: str) -> int:
    return common_tokens(*(each.encode("utf-32-le", "surrogatepass") for each in (a, b)))


@dataclass(frozen=True)
class Places:
    """They are offsets in `text`, which `chat` was rendered as."""

    tokenizer: Tokenizer
    chat: Chat
    text: str

    @functools.cached_property
    def token_ends(self) -> list[int]:
        return self.tokenizer.token_ends(self.text, add_special_tokens=False)

    def at(self, message: int, offset: int = 0) -> int:
        """Of a character of a message's content. The text's end if the template leaves that out."""
        messages = list(self.chat.messages)
        content = plain_messages([messages[message]], "system")[0]["content"]
        offset = max(offset, len(content) - len(content.lstrip()))  # which templates may trim
        messages[message] = {**messages[message], "content": content[:offset] + STAND_IN + content[offset:]}
        return self._parts_from(replace(self.chat, messages=messages))

    def after(self, message: int, offset: int | None) -> int:
        """As `at`. With no offset, all that comes before the next message's content."""
        if offset is not None:
            return self.at(message, offset)
        return self.at(message + 1) if message + 1 < len(self.chat.messages) else len(self.text)

    def after_tool(self, tool: int) -> int:
        tools = [*self.chat.tools[: tool + 1], Tool(name=STAND_IN)]
        return self._parts_from(replace(self.chat, tools=tools, allowed_tools=None))

    def message_at(self, place: int) -> int | None:
        """The last message whose content starts at or before a place."""
        count = bisect_right(range(len(self.chat.messages)), place, key=self.at)
        return count - 1 if count else None

    def _parts_from(self, other: Chat) -> int:
        return common_characters(self.text, self.tokenizer.template.render(other))
