"""The default maths grader: math-verify, behind a few rules that close its gaps. Runs only in workers."""

import logging
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import accumulate
from typing import Any

import math_verify
from latex2sympy2_extended.antlr_parser import PSParser
from sympy import Integer

from coppice.envs.answers import between_tags, final_answer, without_echo
from coppice.envs.outcome import Fault, Outcome, Score
from coppice.types import Message

# math-verify's timeouts are off, because it reports one as a wrong answer. It would warn about that.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# OmegaConf pins ANTLR 4.9, and the LaTeX parser generated for it lacks a method that its reader calls.
# Without this, no percentage in LaTeX can be parsed.
if not hasattr(PSParser.AtomContext, "FUNC_GAMMA"):
    PSParser.AtomContext.FUNC_GAMMA = lambda self: None

_DECIMAL_PLACES = 6  # math-verify's own default
_MOST_WORDS = 8  # in a gold answer; no reply could match a longer one, so every score would be 0
_NUMBER = r"(?:-?(?:\d{1,3}(?:[, ]\d{3}(?!\d))+|\d+)(?:\.\d+)?(?:/\d+)?)"

# Ways of writing a number that math-verify does not see through, each with a way that it does.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        ("\u2212", "-"),
        (r"\\(?:boxed|fbox)\s*\{", r"\\boxed{"),
        (r"\\boxed\{\s*\}", ""),  # from an instruction that the reply repeats
        (r"\\[dt]frac", r"\\frac"),
        (r"(?<=\d)\\,(?=\d{3})", ""),
        (r"-\\?\$(?=\d[\d,.]*(?:\s|$))", "-"),
        (r"\\\$(?=\d)", ""),
        (rf"\\(?:text|textbf|mathbf|mathrm)\{{\s*({_NUMBER})\s*\}}", r"\1"),
        (rf"\\boxed\{{\\text(?:bf)?\{{\s*({_NUMBER})( [A-Za-z ]+)\}}\}}", r"\\boxed{\1\\text{\2}}"),
        (rf"(?<![\w)*])(\*{{1,3}}|_{{1,2}}|[`\"])({_NUMBER})\1(?![\w(])", r"\2"),
        (r"((?<!\d):|#|[\u3000-\u9fff\uff1a])(?=-?\d)", r"\1 "),
        (r"(^|\bis |[:=] )\((-?\d+(?:\.\d+)?)\)(?=\W*\Z)", r"\1\2"),
        (r"(?i)\bto answer\b", "to solve"),  # it takes the first number after the word "answer"
    ]
]
# After a reply's last number, as in "58 (12 + 46)", this is no factor.
_WORKING = re.compile(r"(?<=\d) \( ?[\d.]+(?:(?: ?[-+*/\u00d7] ?| x )[\d.]+)+ ?\)(?=[^\d$}\\]*\Z)")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3,}")
# Two numbers joined by "or", or three in a row. Two with a comma may be prose: "out of 100, 58 are left".
_OPTIONS = re.compile(
    rf"(?<![\d.])(?>{_NUMBER})(?:,? or (?>{_NUMBER})|(?:[,;]?\s+(?:or )?(?>{_NUMBER})){{2,}}+)(?=\D*\Z)"
)
_DECIMAL = re.compile(r"\d+(?:\.\d+)?")
_SUM = re.compile(r"(?:[-+*/()\d. \u00d7\u00f7]|\\times|\\cdot|\\div)+")
# Most gold answers and many replies. math-verify reads them the same way, but takes a millisecond.
_LAST_BOX = re.compile(r"\\boxed\{(0|-?[1-9][0-9]{0,14})\}(?:\$*|\s*\\[)\]])\.?\Z")


@dataclass(frozen=True)
class _Gold:
    text: str
    parsed: list[Any]
    decimal_places: int


def grade(response: str, answer: str, messages: list[Message]) -> Outcome:
    """1 if the reply's final answer is mathematically equal to the gold answer, else 0."""
    gold = _read_gold(answer)
    if not gold.parsed:
        return Fault("has a gold answer that is empty, or is prose with no final answer; check output_key")
    reply = without_echo(response, messages)
    if tagged := list(dict.fromkeys(filter(None, map(str.strip, _TAGGED.findall(reply))))):
        if len(tagged) > 1:
            return Score(0.0, " or ".join(tagged))
        reply = tagged[0]
    reply = _tidy(reply if _WORKING.search(gold.text) else _WORKING.sub("", reply))
    given = _parse(_boxed(reply) if _is_bare(reply, gold) else reply)
    if not given:
        return Score(0.0)
    extracted = str(given[-1])  # math-verify puts the text that it read after the expression
    if not _equal(gold, given) or _is_anagram(extracted, gold) or _restates(extracted, reply, gold, messages):
        return Score(0.0, extracted)
    if options := _hedge(reply, gold):
        return Score(0.0, options)
    return Score(1.0, extracted)


def math_expr(response: str, answer: str, tag: str) -> Outcome:
    given = between_tags(response, tag) or ""
    return grade("" if f"{tag}>" in given else given, answer, [])  # several pairs of tags are a hedge


def geo3k(response: str, answer: str, format_score: float) -> Outcome:
    """Mostly for a right answer in the last box, and partly for a box after the thinking."""
    _, found, rest = response.rpartition("\\boxed{")
    depths = accumulate((char == "{") - (char == "}") for char in rest)
    end = next((at for at, depth in enumerate(depths) if depth < 0), 0)
    outcome = grade(_boxed(rest[:end]) if found else "", answer, [])
    if isinstance(outcome, Fault):
        return outcome
    formatted = "}" in response.partition("</think>")[2].partition("\\boxed{")[2]
    return Score((1 - format_score) * outcome.value + format_score * formatted, outcome.extracted)


@lru_cache(maxsize=256)
def _read_gold(answer: str) -> _Gold:
    text = _tidy(final_answer(answer))
    if re.fullmatch(r"-?\d+(\.\d+)?e[+-]\d\d", text):  # how Python prints a float; LaTeX sees Euler's e
        text = format(Decimal(text), "f")
    text = re.sub(r"^\\[(\[](.*)\\[)\]]$", r"\1", text)
    small = re.fullmatch(r"-?0\.(0*)\d+", text)  # rounding must not turn a small answer into zero
    if r"\boxed" in text:
        parsed = _parse(text)
    else:
        parsed = _parse(_boxed(text)) if text and len(_WORD.findall(text)) <= _MOST_WORDS else []
    return _Gold(text, parsed, _DECIMAL_PLACES + (len(small[1]) if small else 0))


def _tidy(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip().removesuffix(".")


def _is_bare(reply: str, gold: _Gold) -> bool:
    """Whether the reply is only an answer, such as `x+1`, which math-verify reads only inside LaTeX marks."""
    if not reply or re.search(r"\n|\$|\\[(\[]|\\boxed", reply):
        return False
    if reply.casefold() == gold.text.casefold():
        return True
    return not _WORD.search(reply) and ("\\" in reply or not re.fullmatch(_NUMBER, gold.text))


def _is_anagram(extracted: str, gold: _Gold) -> bool:
    """To math-verify a word is a product of letters, in any order."""
    words = all(map(_WORD.fullmatch, (extracted, gold.text)))
    return words and extracted.casefold() != gold.text.casefold()


def _restates(extracted: str, reply: str, gold: _Gold, messages: list[Message]) -> bool:
    """Whether the reply gives a sum of the question's own numbers, such as `7 + 5`, and never its result."""
    result, terms = gold.text.lstrip("-").replace(",", ""), _DECIMAL.findall(extracted)
    if not (_DECIMAL.fullmatch(result) and _SUM.fullmatch(extracted) and len(terms) > 1):
        return False
    if "." in result and re.fullmatch(_NUMBER, extracted.replace(" ", "")):  # as 1/2 is 0.5
        return False
    asked = " ".join(str(message["content"]) for message in messages if message["role"] == "user")
    written = _DECIMAL.findall(f"{reply} {reply.replace(',', '')}")
    return set(terms) <= set(_DECIMAL.findall(asked)) and result not in written


def _hedge(reply: str, gold: _Gold) -> str | None:
    """The list that an unboxed reply ends with, if it holds the right answer among wrong ones."""
    if r"\boxed" in reply:
        return None
    if re.fullmatch(rf"{_NUMBER}[,;]?\s+{_NUMBER}", reply):
        options = reply
    elif found := _OPTIONS.search(reply):
        options = found[0]
    else:
        return None
    verdicts = {_equal(gold, _parse(number)) for number in set(re.findall(_NUMBER, options))}
    return options if len(verdicts) > 1 else None


def _boxed(text: str) -> str:
    return rf"\boxed{{{text}}}"


def _parse(text: str) -> list[Any]:
    if (box := _LAST_BOX.search(text)) and text.count("boxed") == 1 and "final answer" not in text.lower():
        return [Integer(box[1]), box[1]]
    return math_verify.parse(text, parsing_timeout=None)


def _equal(gold: _Gold, given: list[Any]) -> bool:
    # math-verify takes 25% for 25, but not 12.5% for 12.5.
    if given and gold.text.rstrip("\\%") == str(given[-1]).rstrip("\\%"):
        return True
    return math_verify.verify(gold.parsed, given, float_rounding=gold.decimal_places, timeout_seconds=None)
