"""Tells one version of a user's function from another."""

import ast
import hashlib
import inspect
import textwrap
from contextlib import suppress
from functools import partial
from typing import Any

_LITERALS = (str, int, float, bool)


def code_hash(function: Any) -> str:
    """Of its own code and the plain values bound to it. Comments do not count, nor what it calls."""
    bound: list[Any] = []
    if isinstance(function, partial):
        bound, function = [*function.args, *function.keywords.values()], function.func
    function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    text = ""
    if code := getattr(function, "__code__", None):
        bound += [*(function.__defaults__ or ()), *inspect.getclosurevars(function).nonlocals.values()]
        # Bytecode differs between Python versions, so it serves only where there is no source of its own.
        text = repr((code.co_code, code.co_names, [x for x in code.co_consts if type(x) in _LITERALS]))
        if code.co_name != "<lambda>":
            with suppress(OSError, SyntaxError):
                text = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    values = "".join(repr(value) for value in bound if type(value) in _LITERALS)
    return hashlib.sha256((text + values).encode()).hexdigest()[:16]
