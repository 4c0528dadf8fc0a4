"""A trained vision-language model, as plain transformers and peft load it."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

import coppice
from tests.runs import hashed, outcome
from tests.tiny_vision import noise

LORA = "policy.dtensor_cfg.lora_cfg"
ROWS = [{"input": "What?", "output": f"{n} things", "image": noise(n, 20 + 4 * n)} for n in range(4)]


def stock_loss(model, processor):
    logprobs = []
    for row in ROWS:
        parts = [{"type": "image", "image": row["image"]}, {"type": "text", "text": row["input"]}]
        messages = [{"role": "user", "content": parts}]
        messages.append({"role": "assistant", "content": [{"type": "text", "text": row["output"]}]})
        inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
        count, ids = len(row["output"]) + 1, inputs["input_ids"][0]  # a line break follows the stop token
        logits = model(**inputs).logits[0, -count - 2 : -2]
        logprobs.append(logits.log_softmax(-1)[range(count), ids[-count - 1 : -1]])
    return -torch.cat(logprobs).mean().item()


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("smolvlm", ["policy.tokenizer.processor_kwargs.do_image_splitting=false"]),
        ("llava", [f"{LORA}.enabled=true"]),
        ("gemma3", [f"{LORA}={{enabled: true, train_embeddings: true}}", "policy.freeze_vision_tower=true"]),
    ],
)
def test_the_export_has_the_loss_that_training_went_on_from(supervised, vision_folder, family, overrides):
    recipe = supervised(
        "sft", checkpointing={"save_period": 1}, data={"validation": None}, sft={"val_period": 0}
    )
    result = coppice.run(recipe, model=vision_folder(family), train=ROWS, overrides=overrides)
    first, second = (step["train/loss"] for step in result.metrics)
    assert abs(first - second) > 0.01
    coppice.export("results/sft/step_1", "whole")
    model, base = (AutoModelForImageTextToText.from_pretrained(x) for x in ("whole", vision_folder(family)))
    assert stock_loss(model, AutoProcessor.from_pretrained("whole")) == pytest.approx(second, rel=1e-5)
    assert "AutoModelForImageTextToText.from_pretrained" in Path("whole/README.md").read_text()
    towers = zip(*(each.get_encoder("image").parameters() for each in (model, base)), strict=True)
    assert all(torch.equal(*pair) for pair in towers) == (family == "gemma3")
    if family != "smolvlm":
        coppice.export("results/sft/step_1", "adapter", adapter=True)
        model, processor = AutoPeftModel.from_pretrained("adapter"), AutoProcessor.from_pretrained("adapter")
        assert stock_loss(model, processor) == pytest.approx(second, rel=1e-5)


def test_a_run_on_text_keeps_the_tower_as_it_is_and_a_processor_that_it_did_not_load(
    supervised, vision_folder
):
    shutil.copytree(vision_folder("llava"), "words", ignore=shutil.ignore_patterns("processor_config.json"))
    recipe = supervised("sft", data={"validation": None}, sft={"val_period": 0})
    rows = [row | {"image": None} for row in ROWS]
    coppice.run(recipe, model=vision_folder("llava"), train=rows, overrides=["policy.tokenizer.name=words"])
    coppice.export("results/sft", "whole")
    assert AutoProcessor.from_pretrained("whole").image_processor.crop_size.height == 16
    model, base = (AutoModelForImageTextToText.from_pretrained(x) for x in ("whole", vision_folder("llava")))
    towers = [each.get_encoder("image").state_dict() for each in (model, base)]
    torch.testing.assert_close(*towers, rtol=0, atol=0)
    trained = ["policy.tokenizer.name=words", "policy.freeze_vision_tower=false"]
    [error] = coppice.check(recipe, model=vision_folder("llava"), train=rows, overrides=trained)["errors"]
    assert "freeze_vision_tower: was true, is now false" in error["message"]
    assert "AutoModelForImageTextToText.from_pretrained" in Path("whole/README.md").read_text()


def test_a_run_on_text_that_began_with_its_tower_unfrozen_continues_so(supervised, vision_folder):
    recipe = supervised("sft", data={"validation": None}, sft={"val_period": 0})
    given = {"model": vision_folder("llava"), "train": [row | {"image": None} for row in ROWS]}
    coppice.run(recipe, **given, overrides=["sft.max_num_steps=1", "policy.freeze_vision_tower=false"])
    result = coppice.run(recipe, **given, overrides=["sft.max_num_steps=2"])
    assert "freeze_vision_tower: false" in (result.log_dir / "config.yaml").read_text()
    assert Path("results/sft/step_2").is_dir()


def test_a_run_with_kept_features_resumes_to_the_bit(recipe, vision_folder):
    recipe(policy={"freeze_vision_tower": True}, data={"validation": None})

    def run(name, steps):
        overrides = [f"checkpointing.checkpoint_dir={name}", f"logger.log_dir={name}-logs"]
        task = {"model": vision_folder("qwen3_vl"), "train": ROWS, "reward": hashed}
        result = coppice.run("recipe.yaml", overrides=[*overrides, f"grpo.max_num_steps={steps}"], **task)
        return outcome(result.log_dir, result.model_path)

    run("broken", 2)
    assert run("broken", 4) == run("whole", 4)
