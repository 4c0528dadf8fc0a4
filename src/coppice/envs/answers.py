"""What every built-in grader does to a gold answer and a reply before it compares them."""

import re

from coppice.types import Message

_FINAL_LINE = re.compile(r"(?:.*####|A:|Answer:)\s*(\S.*)")
_SHORTEST_PROMPT = 3  # words; a shorter prompt may turn up in an honest reply
_SHORTEST_EXCERPT = 10


def final_answer(text: str) -> str:
    """The end of a worked solution whose last line is like `#### 72` or `A: 72`; otherwise all the text."""
    marked = _FINAL_LINE.fullmatch(text.strip().rpartition("\n")[2])
    return marked[1] if marked else text.strip()


def without_echo(response: str, messages: list[Message]) -> str:
    """The reply less any copy of the prompt, whose last number is sometimes the right answer by chance."""
    for message in messages:
        if message["role"] == "assistant" or not isinstance(message["content"], str):
            continue
        prompt, reply = message["content"].strip(), response.strip()
        if reply in prompt and (reply.endswith("?") or len(reply.split()) >= _SHORTEST_EXCERPT):
            return ""
        if len(prompt.split()) >= _SHORTEST_PROMPT:
            response = response.replace(prompt, " ")
    return response
