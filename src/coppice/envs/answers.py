"""What every built-in grader does to a gold answer and a reply before it compares them."""

from coppice.types import Message

_SHORTEST_PROMPT = 3  # words; a shorter prompt may turn up in an honest reply
_SHORTEST_EXCERPT = 10


def final_answer(text: str) -> str:
    """What follows `####` on the last line, as in GSM8K's worked solutions; otherwise all of the text."""
    last_line = text.strip().rpartition("\n")[2]
    _, marker, after = last_line.rpartition("####")
    return after.strip() if marker and after.strip() else text.strip()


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
