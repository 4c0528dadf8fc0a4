"""Finds stop strings in which a line break was written, but not read as one."""

import re
import warnings
from collections.abc import Iterator

from coppice.config.tree import KeyPath, Tree, get, key_of
from coppice.errors import Problem

_LATEX = """ne neq neg nu nabla not notin ni nleq ngeq nless ngtr nmid nsubseteq nexists natural newline
    newpage newcommand noindent nonumber notag normalsize"""
_BACKSLASH_N = re.compile(rf"(?!\\({'|'.join(_LATEX.split())})(?![A-Za-z]))\\n")


def unread_line_breaks(tree: Tree, overridden: set[KeyPath]) -> Iterator[Problem]:
    """A stop string that was meant to hold a line break never matches. Only a file may mean it as it is."""
    message = r"its \n is a backslash and an n. For a line break, put it in the recipe, in double quotes."
    for path in (("policy", "generation", "stop_strings"), ("generation", "stop_strings")):
        stops = get(tree, path)
        if isinstance(stops, list) and any(_BACKSLASH_N.search(str(stop)) for stop in stops):
            if any(written[: len(path)] == path for written in overridden):
                yield Problem(key_of(path), message)
            else:
                warnings.warn(f"{key_of(path)}: {message}", stacklevel=1)
