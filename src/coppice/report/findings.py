"""The findings of `coppice check`, for a person to read."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_IGNORED_SHOWN = 12


def describe_ignored(keys: Sequence[str]) -> str:
    """The keys, or for a long list the blocks that they are in."""
    if len(keys) > _IGNORED_SHOWN:
        blocks = Counter(".".join(key.split(".")[:-1][:2]) or key for key in keys)
        keys = [
            *(f"{count} in {block}" for block, count in blocks.items()),
            "each named by coppice check --json",
        ]
    return f"Keys that have no effect here: {', '.join(keys)}."


def describe_check(found: Mapping[str, Any]) -> Iterator[str]:
    if found["ignored"]:
        yield describe_ignored(found["ignored"])
    yield _devices(found["resources"], found["config"].get("cluster", {}))
    if "datasets" in found:
        yield from map(_dataset, found["datasets"])
        yield from found["notes"]
        yield from _sample(found["sample"])
        memory = found["memory"]
        cache = f", and while sampling up to {memory['cache_limit_gb']:.1f} GB of cache"
        yield f"\nSteps: {found['steps']:,}" if found["steps"] else "\nIt evaluates, and trains nothing."
        yield (
            f"Memory for each device, roughly: {memory['state_gb']:.1f} GB of weights and training state, "
            f"{memory['activations_gb']:.1f} GB of activations{cache * bool(memory['cache_limit_gb'])}. "
            f"Here one has {memory['device_gb']:.1f} GB."
        )
        if memory["state_gb"] + memory["activations_gb"] > memory["device_gb"]:
            remedies = "more devices, a smaller model, shorter sequences or activation checkpointing"
            yield f"That will not fit. Use {remedies}."
    yield "No errors."


def _devices(resources: Mapping[str, Mapping[str, int]], cluster: Mapping[str, int]) -> str:
    def shape(devices: Mapping[str, int]) -> str:
        return f"{devices.get('num_nodes', 1)} x {devices.get('gpus_per_node', 1)}"

    used = (f"{role.replace('_', ' ')} {shape(own)}" for role, own in resources.items() if own["num_nodes"])
    return f"Nodes x devices, of {shape(cluster)}: {', '.join(used)}."


def _sample(sample: Mapping[str, Any]) -> Iterator[str]:
    if "prompt" in sample:
        yield "\nThe first prompt, as the model sees it:"
        yield f"{sample['prompt']}[[ the sampled reply: only this is trained ]]"
        if sample["answer"] is not None:
            yield f"Its gold answer: {sample['answer']}"
        return
    for number, pieces in enumerate(sample["sequences"], 1):
        marks = "; only text in [[ ]] is trained" * any(piece["trained"] for piece in pieces)
        yield f"\nThe first row, as the model sees it ({number} of {len(sample['sequences'])}{marks}):"
        yield "".join(f"[[{piece['text']}]]" if piece["trained"] else piece["text"] for piece in pieces)


def _dataset(rows: Mapping[str, Any]) -> str:
    tokens = rows["prompt_tokens"]
    among = "" if rows["rows_measured"] == rows["rows"] else f" (in {rows['rows_measured']:,} rows)"
    env, kind = (f", env {rows['env']}", "Prompt tokens") if rows["env"] else ("", "Tokens")
    return (
        f"{rows['name']} ({rows['role']}{env}): {rows['rows']:,} rows kept, "
        f"{rows['dropped']:,} dropped. {kind}{among}: median {tokens['p50']}, 90% {tokens['p90']}, "
        f"99% {tokens['p99']}, most {tokens['p100']}."
    )
