"""Messages, and the one reader that makes them from agents' replies, models' completions and logs.

To read something new, add to the file that knows its kind:

- `responses.py`: what a provider wraps its messages in, with the finish reason and the usage
- `dialects.py`: each protocol's form of a message
- `content.py`: the parts of a message's content
- `calls.py`: the keys of a tool call and of its result
- `reasoning.py`: the tags that mark reasoning in a text
- `failures.py`: the marks of a failed call and of a broken turn
- `unread.py`: what looks like calls or speech among the keys that are left
- `leftovers.py`: the texts under the other keys, in which a check may yet find its tool or its words

They write to the `Transcript` of `transcript.py`, which numbers turns and pairs results with calls.
"""

from evalmatrix.messages.dialects import from_chat
from evalmatrix.messages.model import Chat, Message, Speaker, ToolCall, calls_with_results
from evalmatrix.messages.reasoning import without_reasoning

__all__ = ["Chat", "Message", "Speaker", "ToolCall", "calls_with_results", "from_chat", "without_reasoning"]
