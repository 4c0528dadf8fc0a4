"""How a raw row becomes a conversation or a preference pair. `coppice.config.datasets` says which applies."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from hashlib import sha256
from string import ascii_uppercase
from typing import Any

from coppice.config.data import DataEntry
from coppice.data import visual
from coppice.data.attach import images_of
from coppice.data.cells import (
    ABSENT,
    Skip,
    as_messages,
    as_text,
    as_turns,
    column,
    decoded,
    filled,
    held_messages,
    number,
)
from coppice.data.files import BadRow, Row
from coppice.types import Message

_OPEN_ASSISTANT_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}


@dataclass(slots=True)
class Example:
    prompt: str | list[Message]  # text stands for one user message, and is far cheaper to check
    answer: str | None = None
    tools: Any = None
    replies: tuple[list[Message], ...] = ()  # the answer as it was written, or chosen and rejected
    images: list[Any] | None = None  # in place of the row's own column

    @property
    def messages(self) -> list[Message]:
        return as_turns(self.prompt, "user")


Layout = Callable[[Row, DataEntry], Example]
# Columns that show a row to be OpenAI's, ShareGPT's or Alpaca's.
_OWN_FORMATS = frozenset(("messages", "conversations", "instruction"))
_COLUMNS = _OWN_FORMATS | {
    *(
        "chosen",
        "completions",
        "context",
        "history",
        "label",
        "preferred_output",
        "prompt",
        "system",
        "tools",
    ),
    *("image", "images"),
}


@lru_cache(256)
def _misspelt(names: tuple[Any, ...]) -> dict[str, str]:
    plain = {name: str(name).strip().lower() for name in names}
    return {name: own for name, own in plain.items() if own in _COLUMNS and own not in names}


def tidied(row: Row) -> Row:
    """With the columns that show a layout under their plain names, whatever their case and spacing."""
    renames = _misspelt(tuple(row))
    return {renames.get(name, name): value for name, value in row.items()} if renames else row


def response(row: Row, entry: DataEntry) -> Example:
    """A question or a conversation, and a gold answer from its own column or the last assistant turn."""
    input_key, output_key = entry.input_key, entry.output_key
    question = row.get(input_key or "input")
    if type(question) is not str or question[:1] in "[{" or not (input_key or _OWN_FORMATS.isdisjoint(row)):
        question = _question(row, input_key)
    if "system" in row and not input_key:
        question = _with_system(row, as_turns(question, "user"))
    if isinstance(question, list):
        example = _conversation(question, row, entry)
        example.tools = _tools(row)
        wanted = example.answer is None or output_key
        answer = column(row, output_key or "output", "output_key", None) if wanted else None
    else:
        example = Example(question if question.strip() else filled(question, bool(images_of(row, entry))))
        answer = column(row, output_key or "output", "output_key", ABSENT if output_key else None)
    if (type(answer) is not str or answer[:1] in "[{") and (turns := held_messages(answer)):
        example.answer, example.replies = as_text(turns[-1].get("content")), (turns,)
    elif answer is not None:
        example.answer = as_text(answer)
        example.replies = () if example.answer else (as_turns("", "assistant"),)
    return example


def _question(row: Row, input_key: str | None) -> str | list[Message]:
    named = column(row, input_key, "input_key", None) if input_key else None
    if named is None and (messages := column(row, "messages", "input_key", None)):
        return as_messages(messages)
    if named is None and (turns := column(row, "conversations", "input_key", None)):
        return _with_system(row, as_messages(turns))
    if not input_key and column(row, "instruction", None, None) is not None:
        return _alpaca(row)
    value = column(row, input_key or "input", "input_key")
    if turns := held_messages(value):
        return turns
    if isinstance(value, Mapping):
        raise BadRow("the question is an object. Set input_key to a column of text or of messages.")
    return as_messages(value) if isinstance(value, list | tuple) else as_text(value) or ""


def _alpaca(row: Row) -> list[Message]:
    parts = (as_text(column(row, name, None, None)) for name in ("instruction", "input"))
    history = decoded(row.get("history")) or []
    earlier = held_messages(history) or []
    if not (earlier or all(isinstance(exchange, list) and len(exchange) == 2 for exchange in history)):
        raise BadRow("history should be a list of [question, answer] pairs, or of messages.")
    texts = [
        *(text for exchange in history for text in exchange if not earlier),
        "\n\n".join(filter(None, parts)),
    ]
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return _with_system(row, earlier + as_messages(turns))


def _with_system(row: Row, messages: list[Message]) -> list[Message]:
    system = as_text(row.get("system"))
    return as_turns(system, "system") + messages if system and messages[0]["role"] != "system" else messages


def _tools(row: Row) -> Any:
    """ShareGPT lists bare functions, where templates expect each inside a tool."""
    tools = decoded(row.get("tools"))
    if tools and "conversations" in row:
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return tools


def gsm8k(row: Row, entry: DataEntry) -> Example:
    example = response(row, entry)
    if example.answer and entry.extract_answer is not False:
        example.answer, example.replies = example.answer.rpartition("####")[2].strip(), ()
    return example


def numina(row: Row, entry: DataEntry) -> Example:
    example = response(row, entry)
    unverifiable = (example.answer or "").strip().lower() in ("", "proof", "notfound")
    if entry.verifiable_only is not False and (unverifiable or column(row, "question_type") == "proof"):
        raise Skip("no answer to verify")
    flags = ("problem_is_valid", "solution_is_valid")
    if entry.require_valid is not False and any(column(row, flag) != "Yes" for flag in flags):
        raise Skip("marked invalid")
    return example


def dapo(row: Row, entry: DataEntry) -> Example:
    question = as_messages(column(row, "prompt"))[0]["content"]
    return Example(filled(question), as_text(column(column(row, "reward_model"), "ground_truth")))


def squad(row: Row, entry: DataEntry) -> Example:
    messages = as_turns(column(row, "context"), "system") + as_turns(column(row, "question"), "user")
    answers = column(column(row, "answers"), "text")
    return Example(as_messages(messages), as_text(answers[0]) if answers else None)


def multichoice(row: Row, entry: DataEntry) -> Example:
    options = decoded(column(row, "options"))
    if isinstance(options, list):
        options = dict(zip(ascii_uppercase, options, strict=False))
    if not isinstance(options, Mapping):
        raise BadRow('options should be a list, or a text for each letter, such as {"A": ..., "B": ...}.')
    question = column(row, entry.input_key or "question", "input_key")
    return _choices(question, options, column(row, entry.output_key or "answer", "output_key"))


def mmlu(row: Row, entry: DataEntry) -> Example:
    options = {letter: column(row, letter) for letter in "ABCD"}
    return _choices(column(row, "Question"), options, column(row, "Answer"))


def gpqa(row: Row, entry: DataEntry) -> Example:
    """The order of the options is drawn from the question, so it is the same in every run."""
    columns = ["Correct Answer", *(f"Incorrect Answer {number}" for number in (1, 2, 3))]
    question = column(row, "Question")
    order = sorted(columns, key=lambda name: sha256(f"{name} {question}".encode()).digest())
    options = {letter: column(row, name) for letter, name in zip("ABCD", order, strict=True)}
    return _choices(question, options, "ABCD"[order.index(columns[0])])


def _choices(question: Any, options: Mapping[str, Any], answer: Any) -> Example:
    lines = [f"{letter}) {text}" for letter, text in options.items() if text is not None]
    return Example("\n".join([f"Question: {filled(as_text(question))}", "Options:", *lines]), as_text(answer))


def openai(row: Row, entry: DataEntry) -> Example:
    messages = as_messages(column(row, entry.chat_key or "messages", "chat_key"))
    own = column(row, entry.system_key, "system_key", None) if entry.system_key else None
    if system := own or entry.system_prompt:
        messages = as_messages(as_turns(system, "system")) + messages
    example = _conversation(messages, row, entry)
    example.tools = decoded(column(row, entry.tool_key or "tools", "tool_key", None))
    return example


def helpsteer(row: Row, entry: DataEntry) -> Example:
    better = "response2" if number(row, "overall_preference") > 0 else "response1"
    return Example(_context(column(row, "context")), as_text(column(row, better)))


def helpsteer_pair(row: Row, entry: DataEntry) -> Example:
    replies = column(row, "response1"), column(row, "response2")
    return _pair(column(row, "context"), replies, number(row, "overall_preference"))


def binary_pair(row: Row, entry: DataEntry) -> Example:
    chosen = as_messages(as_turns(column(row, entry.chosen_key or "chosen", "chosen_key"), "assistant"))
    rejected = as_messages(
        as_turns(column(row, entry.rejected_key or "rejected", "rejected_key"), "assistant")
    )
    if any(message["role"] == "user" for message in chosen):  # each side is a whole conversation
        if chosen[:-1] != rejected[:-1]:
            raise BadRow("chosen and rejected differ before their last turn. Give them the same beginning.")
        context, chosen, rejected = chosen[:-1], chosen[-1:], rejected[-1:]
        if (given := held_messages(row.get(entry.prompt_key or "prompt"))) and given != context:
            if given[-len(context) :] != context:
                raise BadRow("prompt differs from the beginning of chosen. Remove it, or make them agree.")
            context = given
    elif entry.prompt_key or "prompt" in row or _OWN_FORMATS.isdisjoint(row):
        context = _context(column(row, entry.prompt_key or "prompt", "prompt_key"))
    else:
        context = _context(_question(row, None))
    return _pair(_with_system(row, context), (chosen, rejected), tools=_tools(row))


def ranked_pair(row: Row, entry: DataEntry) -> Example:
    """NeMo RL's own layout, or any other that its columns show."""
    if "preferred_output" in row:
        given = column(row, "input")
        replies = column(row, "preferred_output"), column(row, "non_preferred_output")
        return _pair(column(given, "messages"), replies, tools=column(given, "tools", None, None))
    if "label" in row and not ("chosen" in row or "completions" in row or entry.chosen_key):
        raise BadRow("has one labelled reply, not a pair. Give each row a prompt, a chosen and a rejected.")
    if "completions" not in row and ("chosen" in row or "context" not in row or entry.chosen_key):
        return binary_pair(row, entry)
    ranked = decoded(column(row, "completions"))
    if not isinstance(ranked, list) or len(ranked) != 2:
        raise BadRow("completions should be a list of exactly two {rank, completion} objects.")
    replies = column(ranked[0], "completion"), column(ranked[1], "completion")
    leaning = number(ranked[0], "rank") - number(ranked[1], "rank")
    return _pair(column(row, "context"), replies, leaning, _tools(row))


def tree_rows(tree: Row) -> list[Row]:
    """A row for each conversation of an OpenAssistant tree."""
    return [{"messages": [_OPEN_ASSISTANT_SYSTEM, *path]} for path in _tree_paths(tree.get("prompt"))]


def article_rows(article: Row) -> list[Row]:
    """A row for each question of a SQuAD article, in the hub's columns."""
    return [
        {
            "context": column(paragraph, "context"),
            "question": column(asked, "question"),
            "answers": {"text": [column(answer, "text") for answer in column(asked, "answers")]},
        }
        for paragraph in column(article, "paragraphs")
        for asked in column(paragraph, "qas")
    ]


def _tree_paths(node: Any, above: tuple[Message, ...] = ()) -> Iterator[list[Message]]:
    """Every conversation that no later assistant turn continues."""
    role = column(node, "role")
    path = (*above, {"role": "user" if role == "prompter" else role, "content": column(node, "text")})
    below = [found for reply in node.get("replies") or () for found in _tree_paths(reply, path)]
    yield from below or [list(path)] * (role == "assistant")


def choose_layout(entry: DataEntry, pairs: bool) -> Layout | None:
    if not pairs and entry.processor == "multichoice_qa_processor" and not entry.spec.multiple_choice:
        return multichoice
    return _LAYOUTS.get((entry.spec.pair_layout if pairs else entry.spec.layout) or "")


def _pair(context: Any, replies: tuple[Any, Any], leaning: float = -1, tools: Any = None) -> Example:
    """`leaning` is negative when the first reply is the better one."""
    first, second = (as_messages(as_turns(reply, "assistant")) for reply in replies)
    if leaning == 0 or first == second:
        raise Skip("tie")
    return Example(_context(context), None, tools, (first, second) if leaning < 0 else (second, first))


def _context(value: Any) -> list[Message]:
    return as_messages(as_turns(value, "user"))


def _conversation(messages: list[Message], row: Row, entry: DataEntry) -> Example:
    answered = messages[-1]["role"] == "assistant"
    prompt = messages[:-1] if answered else messages
    if not any(message["role"] == "user" for message in prompt):
        raise BadRow("the conversation has no user message. Add one.")
    if not "".join(message.get("content") or "" for message in prompt if message["role"] == "user").strip():
        filled("", bool(images_of(row, entry) or any(message.get("images") for message in prompt)))
    if not answered:
        return Example(prompt)
    return Example(prompt, as_text(messages[-1].get("content")), replies=(messages[-1:],))


def _pictured(read: Callable[[Row, DataEntry], visual.Asked], row: Row, entry: DataEntry) -> Example:
    question, answer, images = read(row, entry)
    return Example(question, answer, images=images)


_CONVERSATIONS = (response, gsm8k, numina, dapo, squad, openai, helpsteer, multichoice, mmlu, gpqa)
_PAIRS = (helpsteer_pair, binary_pair, ranked_pair)
_LAYOUTS: dict[str, Layout] = {layout.__name__: layout for layout in _CONVERSATIONS + _PAIRS}
_LAYOUTS |= {
    x.__name__: partial(_pictured, x) for x in (visual.clevr, visual.geometry, visual.mmpr, visual.refcoco)
}
_LAYOUTS["message_tree"] = response  # read after `tree_rows` has made a row of each conversation
