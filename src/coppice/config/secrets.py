"""Settings and messages as they may be saved or sent."""

import os
import re
from typing import Any

from coppice.config.data import EntryConfig
from coppice.config.tree import KeyPath, Tree, leaves

# Not every `token`: a model's special tokens are settings too.
_SECRET = re.compile(
    r"((api|secret|access|private).?key|secret|password|authorization"
    r"|(^|(api|auth|access|bearer|session|hf).?)token|(?-i:_TOKEN))$",
    re.I,
)
_PASSED_ON = {"options", "env_vars", "vllm_kwargs"}  # blocks whose keys could mean anything
_SHORTEST_SECRET = 8
_from_environment: set[str] = set()  # what the recipes of this process have read, and could be a secret


def note_variables(tree: Tree) -> None:
    """Remember what the recipe's `${oc.env:NAME}` stand for, unless that is short or names a file."""
    for _, setting in leaves(tree):
        for name in re.findall(r"oc\.env\s*:[\s'\"]*(\w+)", str(setting)):
            if len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET and not os.path.exists(value):
                _from_environment.add(value)


def without_secrets(node: Any, path: KeyPath = ()) -> Any:
    if isinstance(node, dict):
        return {name: without_secrets(value, (*path, str(name))) for name, value in node.items()}
    if isinstance(node, list | tuple):
        return [without_secrets(item, path) for item in node]
    if not isinstance(node, str):
        return node
    if _SECRET.search(path[-1]):
        return "REDACTED"
    text = without_variables(node) if _is_passed_on(path) else node
    return public_url(text) if re.match(r"[\w+]+://", text) else text


def _is_passed_on(path: KeyPath) -> bool:
    """Whether only other code reads this key. Coppice needs its own keys to open a checkpoint."""
    if path[0] == "data" and len(path) > 2 and path[1] in ("train", "validation", "default"):
        return path[2] not in EntryConfig.model_fields
    return not _PASSED_ON.isdisjoint(path)


def without_variables(text: str) -> str:
    for value in sorted(_from_environment, key=len, reverse=True):
        text = text.replace(value, "REDACTED")
    return text


def public_url(text: str) -> str:
    """`text` without the password or query of an address in it: either may be a secret."""
    # urllib3's errors give an address without its host, as "url: /path?query".
    return re.sub(r"(://|url: /)(?:[^\s/?#]*@)?([^\s?#]*)\S*", r"\1\2", text)
