import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import coppice
from coppice.config import load_recipe
from coppice.config.files import BUNDLED
from coppice.config.reference import documented_keys, key_reference

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "examples" / "configs"


@pytest.mark.parametrize(
    "path",
    [*CONFIGS.glob("*.yaml"), *CONFIGS.glob("evals/*.yaml"), *BUNDLED.glob("*.yaml")],
    ids=lambda path: path.name,
)
def test_a_shipped_recipe_loads_and_its_prompt_takes_a_question(path):
    data = load_recipe(path).config.data
    for entry in data.train_entries + data.validation_entries:
        if entry.prompt_file:
            assert "QUESTION" in (ROOT / entry.prompt_file).read_text().format("QUESTION")


def test_the_acereason_recipe_loads_with_its_layout():
    config = load_recipe(CONFIGS / "recipes" / "llm" / "grpo-acereason-math-7b-16K.yaml").config
    assert (config.cluster.gpus_per_node, config.policy.parallel_sizes) == (8, (2, 2))
    assert (config.policy.train_token_budget, config.policy.logprob_token_budget) == (16384, 32768)
    assert "\\boxed{}" in (ROOT / config.data.train_entries[0].prompt_file).read_text().format("")


@pytest.mark.parametrize(
    "script",
    [
        "run_grpo.py",
        "run_grpo_math.py",
        "run_eval.py",
        "run_sft.py",
        "run_dpo.py",
        "run_rm.py",
        "run_ppo.py",
        "run_distillation.py",
        "run_vlm_grpo.py",
        "run_vlm_sft.py",
    ],
)
@pytest.mark.parametrize("arguments", [["--config", "a.yaml"], []])
def test_a_script_passes_its_arguments_to_the_command(monkeypatch, script, arguments):
    name = "grpo_math_1B" if "run_grpo" in script else script[4:-3]
    name = {"vlm_grpo": "vlm_grpo_3B", "vlm_sft": "sft_vlm_3B"}.get(name, name)
    name = {"ppo": "ppo_math_1B", "distillation": "distillation_math"}.get(name, name)
    command, default = ("eval", "eval") if "eval" in script else ("run", str(CONFIGS / f"{name}.yaml"))
    monkeypatch.setattr(coppice, "cli", SimpleNamespace(main=lambda argv: argv), raising=False)
    monkeypatch.setattr(sys, "argv", [script, "a=1", *arguments, "~b"])
    monkeypatch.syspath_prepend(ROOT / "examples")
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    sys.modules.pop("run_grpo", None)
    assert stopped.value.code == [command, "a.yaml" if arguments else default, "a=1", "~b"]


def test_the_key_reference_is_current():
    page = (ROOT / "docs" / "keys.md").read_text(encoding="utf-8")
    assert page == key_reference(), "run: python -m coppice.config.reference > docs/keys.md"


def test_every_key_is_explained():
    rewards = (ROOT / "docs" / "rewards.md").read_text(encoding="utf-8")
    for key, field in documented_keys():
        assert field.description or (key.startswith("env.") and key.rpartition(".")[2] in rewards), key
