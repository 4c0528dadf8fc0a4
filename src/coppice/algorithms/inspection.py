"""What a run would do, found without loading weights."""

from typing import Any

import numpy as np

from coppice.algorithms.setup import Setup
from coppice.data import PromptSet
from coppice.models.loading import pick_device
from coppice.runtime.memory import plan_memory

# Percentiles come from this many rows, evenly spaced, so that a huge file is not tokenised.
MEASURED_ROWS = 2000


def inspect(setup: Setup) -> dict[str, Any]:
    memory = plan_memory(setup.recipe.config, setup.model_config, pick_device())
    prompt = setup.data.train[0][0]
    return {
        "steps": setup.steps,
        "datasets": [_describe(rows) for rows in setup.data.train + setup.data.validation],
        "notes": setup.data.notes,
        "sample": {"prompt": setup.chat.tokenizer.decode(prompt.tokens), "answer": prompt.answer},
        "memory": {
            "parameters": memory.parameters,
            "state_gb": memory.state_bytes / 1e9,
            "activations_gb": memory.activation_bytes / 1e9,
            "cache_limit_gb": memory.cache_bytes / 1e9,
            "device_gb": memory.device_bytes / 1e9,
        },
    }


def _describe(rows: PromptSet) -> dict[str, Any]:
    picks = np.linspace(0, len(rows) - 1, min(len(rows), MEASURED_ROWS)).round().astype(int)
    lengths = [len(rows[index].tokens) for index in picks]
    return {
        "name": rows.name,
        "role": rows.role,
        "env": rows.env_name,
        "rows": len(rows),
        "dropped": sum(map(len, rows.dropped.values())),
        "prompt_tokens": {f"p{share}": int(np.percentile(lengths, share)) for share in (50, 90, 99, 100)},
        "rows_measured": len(lengths),
    }
