"""A checkpoint's model as a folder to publish or serve."""

import re
import shutil
import textwrap
from pathlib import Path

import yaml

from coppice.checkpoints.directory import Directory, appearing_whole, best_first
from coppice.checkpoints.format import MANIFEST, Checkpoint, Damaged, sync
from coppice.config.ignored import unselected_blocks
from coppice.config.tree import path_of, remove
from coppice.data.sources import public_url
from coppice.errors import InputError, RunError

_CARD = """---
{header}---

# Post-trained with Coppice

The weights after step {step} of {algorithm}, in float32. Plain transformers loads them:

    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)

{sections}"""


def export(source: Path, out: Path) -> Checkpoint:
    """Returns the checkpoint that was exported."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError.at("", f"{out} already exists. Name a new folder, or remove that one.")
    checkpoint = _choose(source)

    from coppice.models.saving import probe_gap

    try:
        with appearing_whole(out.resolve()) as folder:
            for name in checkpoint.model_files:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(checkpoint.path / name, folder / name)
            (folder / "README.md").write_text(_card(checkpoint), encoding="utf-8")
            if gap := probe_gap(folder, checkpoint.manifest.probe):
                saved_by = checkpoint.manifest.versions["transformers"]
                raise RunError(
                    f"the logprobs of {checkpoint.path} differ from the trained model's by {gap:.2g}, "
                    f"so nothing was exported. Try transformers {saved_by}, which saved it."
                )
            sync(folder.rglob("*"))
    except OSError as error:
        raise RunError(f"cannot write {out}: {error.strerror or error}") from error
    return checkpoint


def _choose(source: Path) -> Checkpoint:
    directory, path = Directory(source), source
    if not (source / MANIFEST).exists() and not directory.steps():
        message = f"{source} holds no checkpoint. Give a run's checkpoint_dir, or a step_N folder in it."
        raise InputError.at("", message)
    try:
        if steps := directory.steps():
            path = steps[0]
            settings = Checkpoint.open(path).recipe().config.checkpointing
            path = best_first(directory.checkpoints(), settings)[0].path
        checkpoint = Checkpoint.open(path)
        checkpoint.verify()
    except Damaged as error:
        raise InputError.at("", f"{path} is damaged: {error}. Name another step's folder.") from None
    return checkpoint


def _card(checkpoint: Checkpoint) -> str:
    recipe, manifest = checkpoint.recipe(), checkpoint.manifest
    base = recipe.config.policy.model_name
    # The typed keys alone: a card gets published, and ignored blocks such as `env_vars` can hold secrets.
    settings = recipe.config.model_dump(mode="json", exclude={"logger", "checkpointing"})
    for block in unselected_blocks(settings):
        remove(settings, path_of(block))
    header = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["coppice"]}
    if manifest.identity["policy.model_name"] == base and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", base):
        header["base_model"] = base
    sections = {
        "Base model": {"name": base},
        "Model, data and rewards, by content": manifest.identity,
        "Scores at this step": {
            name: value for name, value in manifest.metrics.items() if name.endswith(("/reward", "/accuracy"))
        },
        "Versions": manifest.versions,
        "Recipe": settings,
    }
    return _CARD.format(
        header=yaml.safe_dump(header),
        step=manifest.step,
        algorithm=recipe.algorithm.upper(),
        sections="\n".join(f"## {title}\n\n{_as_code(values)}" for title, values in sections.items()),
    )


def _as_code(values: object) -> str:
    """Indented, because no text can break out of that, as it could out of a fence."""
    return textwrap.indent(public_url(yaml.safe_dump(values, sort_keys=False, allow_unicode=True)), "    ")
