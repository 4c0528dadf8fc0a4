import yaml

from coppice.config import load_recipe
from coppice.config.secrets import without_secrets
from coppice.envs.outcome import Fault


def test_what_the_environment_gives_to_other_code_is_not_saved(write, monkeypatch, tmp_path):
    variables = {"PASS": "open-sesame", "LEVEL": "hard", "FOLDER": str(tmp_path), "MODEL": "owner/model-1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    path = write("""
        grpo: {}
        policy: {model_name: "${oc.env:MODEL}", dtensor_cfg: {env_vars: {ODD: "${oc.env:PASS}"}}}
        data: {train: {dataset_name: rows.py:Rows, env_name: mine, login: "${oc.env:PASS}"}}
        env:
          mine:
            env_class: judge.py:Judge
            options:
              headers: ["Bearer ${data.train.login}"]
              level: ${oc.env:LEVEL}
              at: ${oc.env:FOLDER}
    """)
    recipe = load_recipe(path)
    assert recipe.config.env["mine"].options["headers"] == ["Bearer open-sesame"]
    saved = yaml.safe_dump(without_secrets(recipe.resolved))
    assert "open-sesame" not in saved + str(without_secrets(recipe.config.in_use()))
    assert Fault("raised", "refused open-sesame").explain([]) == "raised (refused REDACTED)"
    config = load_recipe(write(saved, "saved.yaml")).config
    assert config.policy.model_name == "owner/model-1"
    assert config.env["mine"].options == {
        "headers": ["Bearer REDACTED"],
        "level": "hard",
        "at": str(tmp_path),
    }
