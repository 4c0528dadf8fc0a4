"""How a raw row becomes a conversation or a preference pair. `coppice.config.datasets` says which applies."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from hashlib import sha256
from string import ascii_uppercase
from typing import Any

from pydantic_core import from_json

from coppice.config.data import DataEntry
from coppice.data.files import BadRow, Row
from coppice.types import Message

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ABSENT: Any = object()


class Skip(Exception):
    """A sound row that is of no use for training. The argument is the reason that it is counted under."""


@dataclass(slots=True)
class Example:
    prompt: str | list[Message]  # text stands for one user message, and is far cheaper to check
    answer: str | None = None
    tools: Any = None
    replies: tuple[list[Message], list[Message]] | None = None  # chosen, rejected

    @property
    def messages(self) -> list[Message]:
        return _turns(self.prompt, "user")


Layout = Callable[[Row, DataEntry], Example]


def response(row: Row, entry: DataEntry) -> Example:
    """A question or a conversation, and a gold answer from its own column or the last assistant turn."""
    input_key, output_key = entry.input_key, entry.output_key
    question = row.get(input_key or "input")
    if type(question) is not str or (not input_key and row.get("messages")):
        question = _question(row, input_key)
    if isinstance(question, list):
        example = _conversation(question)
        if example.answer is None or output_key:
            answer = _column(row, output_key or "output", "output_key", None)
            example.answer = example.answer if answer is None else _answer(answer)
        example.tools = _decoded(row.get("tools"))
        return example
    answer = _column(row, output_key or "output", "output_key", _ABSENT if output_key else None)
    return Example(_filled(question), _answer(answer))


def _question(row: Row, input_key: str | None) -> str | list[Message]:
    named = _column(row, input_key, "input_key", None) if input_key else None
    if named is None and (messages := _column(row, "messages", "input_key", None)):
        return _messages(messages)
    value = _column(row, input_key or "input", "input_key")
    if isinstance(value, Mapping):
        raise BadRow("the question is an object. Set input_key to a column of text or of messages.")
    return _messages(value) if isinstance(value, list | tuple) else _answer(value) or ""


def gsm8k(row: Row, entry: DataEntry) -> Example:
    example = response(row, entry)
    if example.answer and entry.extract_answer is not False:
        example.answer = example.answer.rpartition("####")[2].strip()
    return example


def numina(row: Row, entry: DataEntry) -> Example:
    example = response(row, entry)
    unverifiable = (example.answer or "").strip().lower() in ("", "proof", "notfound")
    if entry.verifiable_only is not False and (unverifiable or _column(row, "question_type") == "proof"):
        raise Skip("no answer to verify")
    flags = ("problem_is_valid", "solution_is_valid")
    if entry.require_valid is not False and any(_column(row, flag) != "Yes" for flag in flags):
        raise Skip("marked invalid")
    return example


def dapo(row: Row, entry: DataEntry) -> Example:
    question = _messages(_column(row, "prompt"))[0]["content"]
    return Example(_filled(question), _answer(_column(_column(row, "reward_model"), "ground_truth")))


def squad(row: Row, entry: DataEntry) -> Example:
    messages = _turns(_column(row, "context"), "system") + _turns(_column(row, "question"), "user")
    answers = _column(_column(row, "answers"), "text")
    return Example(_messages(messages), _answer(answers[0]) if answers else None)


def multichoice(row: Row, entry: DataEntry) -> Example:
    options = _decoded(_column(row, "options"))
    if isinstance(options, list):
        options = dict(zip(ascii_uppercase, options, strict=False))
    if not isinstance(options, Mapping):
        raise BadRow('options should be a list, or a text for each letter, such as {"A": ..., "B": ...}.')
    question = _column(row, entry.input_key or "question", "input_key")
    return _choices(question, options, _column(row, entry.output_key or "answer", "output_key"))


def mmlu(row: Row, entry: DataEntry) -> Example:
    options = {letter: _column(row, letter) for letter in "ABCD"}
    return _choices(_column(row, "Question"), options, _column(row, "Answer"))


def gpqa(row: Row, entry: DataEntry) -> Example:
    """The order of the options is drawn from the question, so it is the same in every run."""
    columns = ["Correct Answer", *(f"Incorrect Answer {number}" for number in (1, 2, 3))]
    question = _column(row, "Question")
    order = sorted(columns, key=lambda name: sha256(f"{name} {question}".encode()).digest())
    options = {letter: _column(row, name) for letter, name in zip("ABCD", order, strict=True)}
    return _choices(question, options, "ABCD"[order.index(columns[0])])


def _choices(question: Any, options: Mapping[str, Any], answer: Any) -> Example:
    lines = [f"{letter}) {text}" for letter, text in options.items() if text is not None]
    return Example(
        "\n".join([f"Question: {_filled(_answer(question))}", "Options:", *lines]), _answer(answer)
    )


def openai(row: Row, entry: DataEntry) -> Example:
    messages = _messages(_column(row, entry.chat_key or "messages", "chat_key"))
    own = _column(row, entry.system_key, "system_key", None) if entry.system_key else None
    if system := own or entry.system_prompt:
        messages = _messages(_turns(system, "system")) + messages
    example = _conversation(messages)
    example.tools = _decoded(_column(row, entry.tool_key or "tools", "tool_key", None))
    return example


def helpsteer(row: Row, entry: DataEntry) -> Example:
    better = "response2" if _number(row, "overall_preference") > 0 else "response1"
    return Example(_context(_column(row, "context")), _answer(_column(row, better)))


def helpsteer_pair(row: Row, entry: DataEntry) -> Example:
    replies = _column(row, "response1"), _column(row, "response2")
    return _pair(_column(row, "context"), replies, _number(row, "overall_preference"))


def binary_pair(row: Row, entry: DataEntry) -> Example:
    chosen = _column(row, entry.chosen_key or "chosen", "chosen_key")
    rejected = _column(row, entry.rejected_key or "rejected", "rejected_key")
    return _pair(_column(row, entry.prompt_key or "prompt", "prompt_key"), (chosen, rejected))


def ranked_pair(row: Row, entry: DataEntry) -> Example:
    if "completions" not in row and "chosen" in row:
        return binary_pair(row, entry)
    ranked = _decoded(_column(row, "completions"))
    if not isinstance(ranked, list) or len(ranked) != 2:
        raise BadRow("completions should be a list of exactly two {rank, completion} objects.")
    replies = _column(ranked[0], "completion"), _column(ranked[1], "completion")
    return _pair(_column(row, "context"), replies, _number(ranked[0], "rank") - _number(ranked[1], "rank"))


def conversation_pair(row: Row, entry: DataEntry) -> Example:
    chosen, rejected = _messages(_column(row, "chosen")), _messages(_column(row, "rejected"))
    if chosen[:-1] != rejected[:-1]:
        raise BadRow("chosen and rejected differ before their last turn. Give them the same beginning.")
    return _pair(chosen[:-1], (chosen[-1:], rejected[-1:]))


def tree_paths(node: Any, above: tuple[Message, ...] = ()) -> Iterator[list[Message]]:
    """Every conversation of an OpenAssistant tree that no later assistant turn continues."""
    role = _column(node, "role")
    path = (*above, {"role": "user" if role == "prompter" else role, "content": _column(node, "text")})
    below = [found for reply in node.get("replies") or () for found in tree_paths(reply, path)]
    yield from below or [list(path)] * (role == "assistant")


def choose_layout(entry: DataEntry, pairs: bool) -> Layout | None:
    if not pairs and entry.processor == "multichoice_qa_processor" and not entry.spec.multiple_choice:
        return multichoice
    return _LAYOUTS.get((entry.spec.pair_layout if pairs else entry.spec.layout) or "")


def _pair(context: Any, replies: tuple[Any, Any], leaning: float = -1) -> Example:
    """`leaning` is negative when the first reply is the better one."""
    first, second = (_messages(_turns(reply, "assistant")) for reply in replies)
    if leaning == 0 or first == second:
        raise Skip("tie")
    return Example(_context(context), replies=(first, second) if leaning < 0 else (second, first))


def _context(value: Any) -> list[Message]:
    return _messages(_turns(value, "user"))


def _turns(value: Any, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _conversation(messages: list[Message]) -> Example:
    answered = messages[-1]["role"] == "assistant"
    prompt = messages[:-1] if answered else messages
    if not any(message["role"] == "user" for message in prompt):
        raise BadRow("the conversation has no user message. Add one.")
    _filled("".join(message.get("content") or "" for message in prompt if message["role"] == "user"))
    return Example(prompt, _answer(messages[-1].get("content")) if answered else None)


def _messages(value: Any) -> list[Message]:
    value = _decoded(value)
    if not isinstance(value, list | tuple) or not value:
        raise BadRow("expected a list of messages, each with a role and a content.")
    return [_message(_decoded(message)) for message in value]


def _message(message: Any) -> Message:
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        raise BadRow("a message has no role, or an unknown one. Use system, user, assistant or tool.")
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return message
    if content is None:
        raise BadRow("a message has no content. Give it one.")
    if not isinstance(content, list):
        return message | {"content": _answer(content) or ""}
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise BadRow("a message holds an image or other media, which is not available. Keep only text.")
    return message | {"content": "".join(part["text"] for part in content)}


def _decoded(value: Any) -> Any:
    """A structure that a CSV cell or an Arrow column holds as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return from_json(value) if value else None
    except ValueError:
        raise BadRow("found plain text in place of a list or an object. Write it as JSON.") from None


def _filled(text: str | None) -> str:
    if not text or text.isspace():
        raise Skip("empty prompt")
    return text


def _answer(value: Any) -> str | None:
    """A cell as text; None when it is blank."""
    if isinstance(value, str):
        return value if value and not value.isspace() else None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, float):
        return format(Decimal(str(value)), "f")  # a grader would read 1e-07 as a sum with Euler's number
    if isinstance(value, bool | list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value.decode() if isinstance(value, bytes) else str(value)


def _number(row: Any, name: str) -> float:
    try:
        return float(_column(row, name))
    except (TypeError, ValueError):
        raise BadRow(f"{name} is not a number. Give it one.") from None


def _column(row: Any, name: str, option: str | None = None, default: Any = _ABSENT) -> Any:
    """`row[name]`, whatever the header's letter case. `option` is the recipe key that chose the name."""
    if type(row) is not dict and not isinstance(row := _decoded(row), Mapping):
        raise BadRow(f"expected an object with {name}.")
    if name in row:
        return row[name]
    alike = [value for key, value in row.items() if str(key).strip().lower() == name.lower()]
    if len(alike) == 1:
        return alike[0]
    if default is not _ABSENT and not alike:
        return default
    # Without a header line the "names" are somebody's text, so only those that look like names are shown.
    names = [str(key) for key in row if re.fullmatch(r"[^\W\d][\w-]{0,30}( \w{1,15})?", str(key))][:12]
    found = f" (found {', '.join(names)})" if names else ""
    remedy = f"Add it, or set {option} to the right column." if option else "Add it."
    raise BadRow(f"no column {name}{found}. {remedy}")


def without_nulls(value: Any) -> Any:
    """Undo Arrow's padding of objects. Arrow cannot tell it from a null that was meant, so both go."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


_CONVERSATIONS = (response, gsm8k, numina, dapo, squad, openai, helpsteer, multichoice, mmlu, gpqa)
_PAIRS = (helpsteer_pair, binary_pair, ranked_pair, conversation_pair)
_LAYOUTS: dict[str, Layout] = {layout.__name__: layout for layout in _CONVERSATIONS + _PAIRS}
_LAYOUTS["message_tree"] = response  # read after `tree_paths` has made a row of each conversation
