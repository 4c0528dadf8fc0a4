"""Settings and messages as they may be saved or sent."""

import re
from typing import Any

# Not every `token`: a model's special tokens are settings too.
_SECRET = re.compile(
    r"((api|secret|access|private).?key|secret|password|authorization"
    r"|(^|(api|auth|access|bearer|session|hf).?)token|(?-i:_TOKEN))$",
    re.I,
)


def without_secrets(node: Any, key: str = "") -> Any:
    if isinstance(node, dict):
        return {name: without_secrets(value, str(name)) for name, value in node.items()}
    if isinstance(node, list | tuple):
        return [without_secrets(item, key) for item in node]
    if isinstance(node, str) and _SECRET.search(key):
        return "REDACTED"
    return public_url(node) if isinstance(node, str) and re.match(r"[\w+]+://", node) else node


def public_url(text: str) -> str:
    """`text` without the password or query of an address in it: either may be a secret."""
    # urllib3's errors give an address without its host, as "url: /path?query".
    return re.sub(r"(://|url: /)(?:[^\s/?#]*@)?([^\s?#]*)\S*", r"\1\2", text)
