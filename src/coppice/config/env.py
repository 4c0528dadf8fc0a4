"""The `env` section of a recipe: how each dataset's replies are scored."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_serializer, field_validator

from coppice.config.policy import PolicyConfig, TokenizerConfig
from coppice.errors import Problem

FROM_PYTHON = "<python>"  # stands in the recipe for a reward that was passed as an object

_BUILT_IN = ("math", "math_default")
_UNAVAILABLE = (
    "code",
    "code_jaccard",
    "math_multi_reward",
    "nemo_gym",
    "sliding_puzzle_game",
    "vlm",
)
_REWARD_MODEL = "Skywork/Skywork-Reward-V2-Qwen3-0.6B"
# Keys of NeMo RL's reward-model block that change no score.
_REWARD_MODEL_IGNORED = """dtensor_cfg dynamic_batching max_grad_norm max_model_len offload_optimizer_for_logprob
    processor reward_model_cfg sequence_packing"""
_GRADER_KEYS = ("verifier_type", "math_verify_impl")
_REMEDY = "Use env_name: math, or a reward of your own."


class WeightedReward(BaseModel):
    """One of the functions whose weighted sum is the reward."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    function: str  # file.py:name or package.module:name
    weight: float = Field(1.0, allow_inf_nan=False)
    name: str | None = None  # what it is logged as; the function's own name by default


class Resources(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    num_nodes: int = Field(1, gt=0)
    gpus_per_node: int = Field(1, gt=0)


class EnvConfig(BaseModel):
    """One `env.<name>` block: the user's reward if it names one, else the built-in maths grader."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    reward: list[WeightedReward] | None = Field(None, min_length=1)
    verifier_type: Literal["math", "english_multichoice", "multilingual_multichoice"] = "math"
    math_verify_impl: Literal["hf_math_verify", "dapo_math_verify"] = "hf_math_verify"
    num_workers: int = Field(8, ge=1)  # the most replies that are scored at once
    timeout_seconds: float | None = Field(None, gt=0, allow_inf_nan=False)

    model_name: str | None = Field(None, min_length=1, description="A reward model: a hub id or a folder.")
    tokenizer: TokenizerConfig | None = Field(None, description="That model's, as in `policy.tokenizer`.")
    precision: Literal["float32", "bfloat16"] | None = Field(None, description="As `policy.precision`.")
    batch_size: int | None = Field(None, gt=0, description="As `policy.logprob_batch_size`.")
    resources: Resources | None = Field(None, description="Its devices, in a run with more than one.")
    checkpoint_path: str | None = Field(
        None, description="A step of `coppice run rm`, in place of that model."
    )

    @field_validator("reward", mode="before")
    @classmethod
    def _as_list(cls, reward: Any) -> Any:
        if reward is None:
            return None
        parts = reward if isinstance(reward, list) else [reward]
        return [{"function": part} if isinstance(part, str) else part for part in parts]

    @property
    def reward_model(self) -> PolicyConfig | None:
        if not (name := self.checkpoint_path or self.model_name):
            return None
        tokenizer = {"name": name} | (self.tokenizer.model_dump(exclude_unset=True) if self.tokenizer else {})
        own = {"model_name": name, "precision": self.precision, "logprob_batch_size": self.batch_size}
        return PolicyConfig.model_validate(
            own | {"tokenizer": tokenizer, "reward_model_cfg": {"enabled": True}}
        )

    @field_serializer("tokenizer")
    def _as_written(self, tokenizer: TokenizerConfig | None) -> Any:
        return tokenizer and tokenizer.model_dump(exclude_unset=True)

    @property
    def reads_answers(self) -> bool:
        """Whether a built-in grader is among the rewards: only those say which answer they read."""
        return any(x.function == "math" for x in self.reward) if self.reward else not self.reward_model

    @property
    def deadline(self) -> float:
        """Seconds allowed for one reply. A user's function may call a service, so it gets longer."""
        return self.timeout_seconds or (60.0 if self.reward else 10.0)


def check_envs(
    raw_env: Mapping[str, Any], names: Sequence[str]
) -> tuple[dict[str, EnvConfig], list[Problem], list[str]]:
    """Validate the blocks that datasets name. Returns those blocks, the problems and the ignored keys."""
    blocks: dict[str, EnvConfig] = {}
    problems: list[Problem] = []
    ignored: list[str] = []
    for name in dict.fromkeys(names):
        if refusal := _refusal(name, raw_env):
            problems.append(Problem(f"env.{name}", refusal))
            continue
        raw = ({"model_name": _REWARD_MODEL} if name == "reward_model" else {}) | _block(name, raw_env)
        idle = raw.keys() & _REWARD_MODEL_IGNORED.split() if raw.get("model_name") else set()
        ignored += [f"env.{name}.{key}" for key in idle]
        try:
            blocks[name] = block = EnvConfig.model_validate({k: v for k, v in raw.items() if k not in idle})
        except ValidationError as error:
            problems += [_problem(f"env.{name}", detail) for detail in error.errors()]
            continue
        if block.reward or block.reward_model:
            changed = block.model_dump(exclude_defaults=True)
            ignored += [f"env.{name}.{key}" for key in _GRADER_KEYS if key in changed]
        elif name not in _BUILT_IN:
            message = f"is missing. Set it to file.py:function, or use env_name: math in place of {name}."
            problems.append(Problem(f"env.{name}.reward", message))

    uses_default = "math" in blocks and not blocks["math"].reward
    for name, raw in raw_env.items():
        if name in names or raw is None:
            continue
        if name == "sliding_puzzle_game" or (name == "should_use_nemo_gym" and raw):
            problems.append(Problem(f"env.{name}", f"this environment is not available. {_REMEDY}"))
        elif name == "reward" and not isinstance(raw, Mapping):
            message = "belongs inside a named block: write env.mine.reward, and set env_name: mine in data."
            problems.append(Problem("env.reward", message))
        elif uses_default and isinstance(raw, Mapping) and raw.get("reward"):
            message = (
                "no dataset uses this reward, so replies would be graded by the math environment. "
                f"Set env_name: {name} in the dataset's entry, or remove this block."
            )
            problems.append(Problem(f"env.{name}", message))
        else:
            ignored.append(f"env.{name}")
    return blocks, problems, ignored


def _block(name: str, raw_env: Mapping[str, Any]) -> Any:
    return {} if raw_env.get(name) is None else raw_env[name]


def _refusal(name: str, raw_env: Mapping[str, Any]) -> str | None:
    """Why `name` cannot be an environment, whatever the rest of its block says."""
    raw = _block(name, raw_env)
    if not isinstance(raw, Mapping):
        return "should be a block of keys, such as {reward: my_rewards.py:exact}."
    if "reward_functions" in raw:
        return f"reward_functions selects the vision environment, which is not available. {_REMEDY}"
    if name in _UNAVAILABLE and not raw.get("reward"):
        return f"the {name} environment is not available. {_REMEDY}"
    if not raw and name not in (*_BUILT_IN, "reward_model"):
        return (
            f"a dataset has env_name: {name}, which is not built in and has no block."
            f"{_suggestion(name, {*_BUILT_IN, *map(str, raw_env)} - {name})} "
            f"To score with your own function, set env.{name}.reward to file.py:function."
        )
    return None


def _problem(prefix: str, detail: Mapping[str, Any]) -> Problem:
    path = detail["loc"]
    key = prefix + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    if detail["type"] == "extra_forbidden":
        known = (EnvConfig if len(path) == 1 else WeightedReward).model_fields
        hint = _suggestion(str(path[-1]), known) or f" The keys here are {', '.join(known)}."
        return Problem(key, f"unknown key.{hint}")
    if detail["type"] == "model_type":
        return Problem(key, "should be file.py:function, or {function: file.py:function, weight: 0.5}.")
    return Problem(key, f"{detail['msg']}.")


def _suggestion(word: str, known: Iterable[str]) -> str:
    nearest = get_close_matches(word, sorted(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
