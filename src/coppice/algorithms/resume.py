"""Whether the checkpoints in a recipe's folder are this same run's, and so may be continued."""

import json
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from coppice.algorithms.setup import Setup
from coppice.checkpoints.directory import KEY, Directory
from coppice.checkpoints.format import Checkpoint, checksum
from coppice.config import Config
from coppice.config.algorithms import SAMPLING, SUPERVISED
from coppice.config.code import code_hash
from coppice.config.ignored import expand
from coppice.config.imports import import_object
from coppice.config.tree import key_of, leaves, within
from coppice.errors import InputError

_LOOP = "max_num_epochs max_num_steps val_at_end val_at_start val_period"
# What changes no update: when a run ends, what it reports, and how its work is laid out.
_FREE = {
    "": "checkpointing checks cluster eval logger",
    **dict.fromkeys(
        SAMPLING,
        f"""{_LOOP} dynamic_sampling_max_gen_batches max_val_samples stop_at_validation_metric
        stop_at_validation_threshold val_num_generations_per_prompt val_start_at""",
    ),
    **dict.fromkeys(SUPERVISED, f"{_LOOP} val_batches val_global_batch_size"),
    **dict.fromkeys(
        ("policy", "value"),
        """dynamic_batching generation.colocated generation.kv_cache_gb generation.replay_gb
        logprob_batch_size sequence_packing train_micro_batch_size""",
    ),
    **dict.fromkeys(
        ("policy.dtensor_cfg", "value.dtensor_cfg"),
        "activation_checkpointing context_parallel_size cpu_offload enabled tensor_parallel_size",
    ),
    **dict.fromkeys(
        ("policy.megatron_cfg", "value.megatron_cfg"),
        """activation_checkpointing context_parallel_size optimizer.optimizer_cpu_offload
        tensor_model_parallel_size""",
    ),
    "policy.generation": "backend",
    "policy.generation.vllm_cfg": """enable_prefix_caching enforce_eager gpu_memory_utilization
        tensor_parallel_size""",
    "data": "num_workers",
}
# These count by what they name, in `identity`, so that a file may move.
_BY_CONTENT = {
    "": "env",
    "data": "custom_dataloader default train validation",
    **dict.fromkeys(("policy", "value", "teacher"), "model_name tokenizer"),
}


def identity(setup: Setup) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, spec in setup.models.items():
        model = spec.settings.model_name
        if Path(model).is_dir():
            files = [x for kind in ("config.json", "*.safetensors", "*.bin") for x in Path(model).glob(kind)]
            model = f"files with hash {checksum(sorted(files))[:16]}"
        if name.startswith("env."):
            found[f"{name}.precision"] = str(spec.settings.precision)
        found |= {f"{name}.model_name": model, f"{name}.tokenizer": f"hash {spec.chat.fingerprint}"}
    for role, sets in (("train", setup.data.train), ("validation", setup.data.validation)):
        for index, rows in enumerate(sets):
            weight = f" and weight {rows.entry.weight:g}" if rows.entry.weight else ""
            found[f"data.{role}[{index}]"] = f"{len(rows)} rows with hash {rows.fingerprint}{weight}"
            if not setup.recipe.config.supervised:
                found[f"env.{rows.env_name}"] = setup.environments.describe(rows.env_name)
    data = setup.recipe.config.data
    if data.use_multiple_dataloader and data.custom_dataloader:
        key = "data.custom_dataloader"
        found[key] = f"code with hash {code_hash(import_object(data.custom_dataloader, key))}"
    return found


def versions(setup: Setup) -> dict[str, str]:
    """Of the libraries and the hub's models. They may change within a run, but not in silence."""
    found = {name: version(name) for name in ("coppice", "torch", "transformers")}
    for name in (spec.settings.model_name for spec in setup.models.values()):
        if not Path(name).exists() and isinstance(file := try_to_load_from_cache(name, "config.json"), str):
            found[name] = Path(file).parent.name  # its commit
    return found


def find_resume(setup: Setup, own: dict[str, str]) -> tuple[Checkpoint | None, dict[Path, str]]:
    """The checkpoint to continue from, and the damaged ones after it. `own` is this run's identity."""
    directory = Directory(setup.recipe.config.checkpointing.checkpoint_dir)
    checkpoint, damaged = directory.latest_whole()
    afresh = f"To start afresh, set {KEY} to a new folder."
    if checkpoint is None:
        if damaged:
            faults = "".join(f"\n  {path.name}: {fault}" for path, fault in damaged.items())
            message = (
                f"no checkpoint in {directory.path} is whole:{faults}\nRestore one to continue. {afresh}"
            )
            raise InputError.at(KEY, message)
        return None, {}
    before = _settings(checkpoint.recipe().config) | checkpoint.manifest.identity
    now = _settings(setup.recipe.config) | own
    if before["algorithm"] != now["algorithm"]:  # the rest follows from that
        before, now = ({"algorithm": settings["algorithm"]} for settings in (before, now))
    if changes := "".join(_changes(before, now)):
        message = (
            f"{directory.path} holds a different run. Since {checkpoint.path.name}, these changed:{changes}\n"
            f"To continue that run, undo them. {afresh}\n"
            f"To branch from its weights, also run `coppice export {checkpoint.path} MODEL` "
            "and set policy.model_name=MODEL"
        )
        raise InputError.at(KEY, message)
    return checkpoint, damaged


def _settings(config: Config) -> dict[str, str]:
    tree, skipped = config.in_use(), [*expand(_FREE), *expand(_BY_CONTENT)]
    if not config.policy.lora:
        skipped.append(config.policy.lora_key)
    return {"algorithm": config.algorithm} | {
        key_of(path): json.dumps(value) for path, value in leaves(tree) if not within(key_of(path), *skipped)
    }


def _changes(before: dict[str, str], now: dict[str, str]) -> Iterator[str]:
    for key in before | now:
        if before.get(key) != now.get(key):
            yield f"\n  {key}: was {before.get(key, 'absent')}, is now {now.get(key, 'absent')}"
