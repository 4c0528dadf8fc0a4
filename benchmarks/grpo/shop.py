"""A task of four turns: three look-ups, each of which needs the result before it, and then an answer."""

import json
import random

TURNS = 4
_DRAWS = random.Random(0)  # results differ between episodes, so no trainer can share them


def find_order(customer: int) -> str:
    """Finds a customer's latest order.

    Args:
        customer: The customer's number.
    """
    return json.dumps({"order": _DRAWS.randrange(10_000), "day": _DRAWS.randrange(28), "status": "shipped"})


def find_parcel(order: int) -> str:
    """Finds the parcel in which an order was sent.

    Args:
        order: The order's number.
    """
    return json.dumps({"parcel": _DRAWS.randrange(10_000), "grams": _DRAWS.randrange(900), "carrier": "post"})


def track(parcel: int) -> str:
    """Says where a parcel was last seen.

    Args:
        parcel: The parcel's number.
    """
    return json.dumps({"depot": _DRAWS.randrange(100), "hours_ago": _DRAWS.randrange(24), "damaged": False})


TOOLS = [find_order, find_parcel, track]


def question(customer: int) -> str:
    return f"I am customer {customer}. Where is my latest order now?"


def demonstration(customer: int) -> dict:
    from transformers.utils import get_json_schema

    messages, found = [{"role": "user", "content": question(customer)}], {"customer": customer}
    for tool, name in zip(TOOLS, ("customer", "order", "parcel"), strict=True):
        call = {"type": "function", "function": {"name": tool.__name__, "arguments": {name: found[name]}}}
        found = json.loads(result := tool(found[name]))
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]
    answer = f"It was seen at depot {found['depot']}, {found['hours_ago']} hours ago."
    return {
        "messages": [*messages, {"role": "assistant", "content": answer}],
        "tools": [*map(get_json_schema, TOOLS)],
    }
