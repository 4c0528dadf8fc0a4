"""The `env` section of a recipe: how each dataset's replies are scored."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from math import ceil
from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from coppice.config.named_rewards import NamedReward
from coppice.config.policy import PolicyConfig, TokenizerConfig
from coppice.config.puzzle import PUZZLE, PUZZLE_DATASET, PUZZLE_ROWS, BoardConfig, PuzzleConfig
from coppice.config.tree import KeyPath, Tree, get, merged
from coppice.errors import Problem

FROM_PYTHON = "<python>"  # stands in the recipe for a reward that was passed as an object

CODE = "code"

_MATH = ("math", "math_default")
_TAGGED = [f"coppice.envs.tagged:{part}" for part in ("correctness", "integer", "format")]
# What a block of this name starts from.
_BUILT_IN: dict[str, Tree] = {
    **{name: {} for name in _MATH},
    "math_multi_reward": {"reward": _TAGGED},
    "code_jaccard": {"reward": "coppice.envs.literal:jaccard"},
    "reward_model": {"model_name": "Skywork/Skywork-Reward-V2-Qwen3-0.6B"},
    CODE: {"env_class": CODE},
    PUZZLE: {"env_class": PUZZLE, "cfg": {}},
}
_UNAVAILABLE = ("nemo_gym",)
_WAITING_WORKERS = 256  # tools and classes mostly wait, and a thread that waits costs little
_PUZZLE_PASSES = 256  # whatever the length of most runs, so that a run can be resumed with more steps
# Keys of NeMo RL's reward-model block that change no score.
_REWARD_MODEL_IGNORED = """dtensor_cfg dynamic_batching max_grad_norm max_model_len
    offload_optimizer_for_logprob processor reward_model_cfg sequence_packing"""
_GRADER_KEYS = ("verifier_type", "math_verify_impl")
_OPTIONS = "The keys of a class of your own go under options."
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
    reward_functions: list[NamedReward] | None = Field(
        None, min_length=1, description="Built-in rewards, each `{name, weight, kwargs}`: see vision.md."
    )
    verifier_type: Literal["math", "english_multichoice", "multilingual_multichoice"] = "math"
    math_verify_impl: Literal["hf_math_verify", "dapo_math_verify"] = "hf_math_verify"
    num_workers: int = Field(8, ge=1)  # the most calls in flight at once
    timeout_seconds: float | None = Field(None, gt=0, allow_inf_nan=False)

    tools: list[str] | None = Field(None, description="Functions that the model may call, as `file.py:name`.")
    env_class: str | None = Field(
        None, min_length=1, description="A class that answers each reply, as `file.py:Name`."
    )
    options: dict[str, Any] | None = Field(None, description="Passed to that class's constructor.")
    terminate_on_evaluation: bool | None = Field(
        None, description="`code`: end the episode once code ends in an expression, and raises nothing."
    )
    cfg: PuzzleConfig | None = Field(
        None, description="`sliding_puzzle_game`: the boards and the move limit."
    )

    model_name: str | None = Field(None, min_length=1, description="A reward model: a hub id or a folder.")
    tokenizer: TokenizerConfig | None = Field(None, description="That model's, as in `policy.tokenizer`.")
    precision: Literal["float32", "bfloat16"] | None = Field(None, description="As `policy.precision`.")
    batch_size: int | None = Field(None, gt=0, description="As `policy.logprob_batch_size`.")
    resources: Resources | None = Field(None, description="Its devices, in a run with more than one.")
    checkpoint_path: str | None = Field(
        None, description="A step of `coppice run rm`, in place of that model."
    )

    @model_validator(mode="before")
    @classmethod
    def _room_to_wait(cls, raw: Any) -> Any:
        waits = isinstance(raw, dict) and (raw.get("tools") or raw.get("env_class") not in (None, CODE))
        return {"num_workers": _WAITING_WORKERS} | raw if waits else raw

    @field_validator("tools", mode="before")
    @classmethod
    def _one_or_many(cls, tools: Any) -> Any:
        return [tools] if isinstance(tools, str) else tools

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
        if self.reward_functions:
            return any(x.name != "format" for x in self.reward_functions)
        if self.reward:
            return any(x.function in ("math", _TAGGED[0]) for x in self.reward)
        return not (self.reward_model or self.env_class)

    @property
    def interactive(self) -> bool:
        """Whether something answers the model's replies."""
        return bool(self.tools or self.env_class)

    @property
    def needs_turns(self) -> bool:
        """Whether a single turn would be useless."""
        return bool(self.tools) or (self.env_class in (CODE, PUZZLE) and not self.terminate_on_evaluation)

    @property
    def deadline(self) -> float:
        """Seconds allowed for one call. A user's function may call a service, so it gets longer."""
        return self.timeout_seconds or (60.0 if self.reward or self.interactive else 10.0)


_KEYS: dict[str, type[BaseModel]] = {
    "": EnvConfig,
    "cfg": PuzzleConfig,
    "game_config": BoardConfig,
    "resources": Resources,
    "tokenizer": TokenizerConfig,
}


def check_envs(
    raw_env: Mapping[str, Any], names: Sequence[str], unnamed: bool = False
) -> tuple[dict[str, EnvConfig], list[Problem], list[str]]:
    """Validate the blocks that datasets name. Returns those blocks, the problems and the ignored keys.

    `unnamed` says that some dataset has no `env_name`.
    """
    blocks: dict[str, EnvConfig] = {}
    problems: list[Problem] = []
    ignored: list[str] = []
    for name in dict.fromkeys(names):
        if refusal := _refusal(name, raw_env):
            problems.append(Problem(f"env.{name}", refusal))
            continue
        raw = _BUILT_IN.get(name, {}) | _block(name, raw_env)
        idle = raw.keys() & _REWARD_MODEL_IGNORED.split() if raw.get("model_name") else set()
        ignored += [f"env.{name}.{key}" for key in idle]
        try:
            blocks[name] = block = EnvConfig.model_validate({k: v for k, v in raw.items() if k not in idle})
        except ValidationError as error:
            has_class = raw.get("env_class") not in (None, CODE, PUZZLE)
            problems += [_problem(f"env.{name}", detail, has_class) for detail in error.errors()]
            continue
        problems += _mismatches(f"env.{name}", block)
        if block.reward or block.reward_functions or block.reward_model or block.env_class:
            changed = block.model_dump(exclude_defaults=True)
            ignored += [f"env.{name}.{key}" for key in _GRADER_KEYS if key in changed]
        elif name not in _MATH:
            message = f"is missing. Set it to file.py:function, or use env_name: math in place of {name}."
            problems.append(Problem(f"env.{name}.reward", message))

    uses_default = "math" in blocks and not (blocks["math"].reward or blocks["math"].reward_functions)
    meant = ("reward", "tools", "env_class", *["reward_functions"] * unnamed)
    for name, raw in raw_env.items():
        if name in names or raw is None:
            continue
        if name == "should_use_nemo_gym" and raw:
            problems.append(Problem(f"env.{name}", f"this environment is not available. {_REMEDY}"))
        elif name == PUZZLE:
            message = (
                "makes its own puzzles, but this recipe names other data. Remove data.train, or this block."
            )
            problems.append(Problem(f"env.{name}", message))
        elif name == "reward" and not isinstance(raw, Mapping):
            message = "belongs inside a named block: write env.mine.reward, and set env_name: mine in data."
            problems.append(Problem("env.reward", message))
        elif uses_default and isinstance(raw, Mapping) and any(map(raw.get, meant)):
            message = (
                "no dataset uses this block, so replies would be graded by the math environment. "
                f"Set env_name: {name} in the dataset's entry, or remove this block."
            )
            problems.append(Problem(f"env.{name}", message))
        else:
            ignored.append(f"env.{name}")
    return blocks, problems, ignored


def with_puzzle_data(written: Tree, own: set[KeyPath]) -> Tree:
    """With a puzzle block, generated puzzles take the place of the data that the recipe inherits."""
    block, data = get(written, ("env", PUZZLE)), written.get("data") or {}
    loop = next((name for name in ("ppo", "distillation") if written.get(name) is not None), "grpo")
    if not (isinstance(block, dict) and isinstance(data, dict) and loop in written):
        return written
    if get(data, ("train", "dataset_name")) != PUZZLE_DATASET:
        sections = ("train", "validation", "default")
        data = {k: v for k, v in data.items() if k not in sections} | {
            name: _own_part(data[name], ("data", name), own)
            for name in sections
            if name in data and any(path[:2] == ("data", name) for path in own)
        }
        if _names_other_data(data.get("train")):
            return written
    sizes = [get(written, (loop, key)) for key in ("max_num_steps", "num_prompts_per_step")]
    steps, prompts = (size if isinstance(size, int) else 0 for size in sizes)
    passes = min(10_000, max(_PUZZLE_PASSES, ceil(steps * (prompts or 32) / PUZZLE_ROWS["train"])))
    cfg = merged(PuzzleConfig().model_dump(), block.get("cfg") or {})
    data = dict(data)
    usuals: dict[str, Tree] = {"train": {"repeat": passes}, "validation": {"split": "validation"}}
    for role, usual in usuals.items():
        entry = data.get(role, {})
        if (entry is not None or role == "train") and not _names_other_data(entry):
            usual |= {"name": "sliding_puzzle", "env_name": PUZZLE, "seed": f"${{{loop}.seed}}"}
            data[role] = merged(usual | (entry or {}), {"dataset_name": PUZZLE_DATASET, "cfg": cfg})
    tree = merged({}, written | {"data": data})
    if (flag := data.get("add_system_prompt")) is not None:  # NeMo RL hands it to the chat template
        tree = merged(tree, {"policy": {"tokenizer": {"chat_template_kwargs": {"add_system_prompt": flag}}}})
    return tree


def _own_part(section: Any, path: KeyPath, own: set[KeyPath]) -> Any:
    if not isinstance(section, dict):
        return section
    return {key: value for key, value in section.items() if (*path, key) in own}


def _names_other_data(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return entry is not None
    return bool(entry.get("data_path")) or entry.get("dataset_name") not in (None, PUZZLE_DATASET)


def _mismatches(key: str, block: EnvConfig) -> Iterator[Problem]:
    if block.reward and block.reward_functions:
        yield Problem(f"{key}.reward", "cannot be combined with reward_functions. Set one of them to null.")
    if block.reward_functions and sum(part.weight for part in block.reward_functions) <= 0:
        yield Problem(f"{key}.reward_functions", "its weights should add up to more than 0. Raise one.")
    if block.tools and block.env_class:
        yield Problem(
            f"{key}.tools", "cannot be combined with a class or a built-in game. Remove one of them."
        )
    if block.options and block.env_class in (None, CODE, PUZZLE):
        yield Problem(f"{key}.options", "are for a class of your own. Set env_class, or remove them.")
    for option, owner in (("terminate_on_evaluation", CODE), ("cfg", PUZZLE)):
        if getattr(block, option) is not None and block.env_class != owner:
            yield Problem(f"{key}.{option}", f"is a key of env.{owner}. {_OPTIONS}")


def _block(name: str, raw_env: Mapping[str, Any]) -> Any:
    return {} if raw_env.get(name) is None else raw_env[name]


def _refusal(name: str, raw_env: Mapping[str, Any]) -> str | None:
    """Why `name` cannot be an environment, whatever the rest of its block says."""
    raw = _block(name, raw_env)
    if not isinstance(raw, Mapping):
        return "should be a block of keys, such as {reward: my_rewards.py:exact}."
    if name in _UNAVAILABLE and not raw.get("reward"):
        return f"the {name} environment is not available. {_REMEDY}"
    if not raw and name not in _BUILT_IN:
        return (
            f"a dataset has env_name: {name}, which is not built in and has no block."
            f"{_suggestion(name, {*_BUILT_IN, *map(str, raw_env)} - {name})} "
            f"To score with your own function, set env.{name}.reward to file.py:function."
        )
    return None


def _problem(prefix: str, detail: Mapping[str, Any], has_class: bool) -> Problem:
    path = detail["loc"]
    key = prefix + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    if detail["type"] == "extra_forbidden":
        item = NamedReward if path[0] == "reward_functions" else WeightedReward
        known = _KEYS.get(path[-2] if path[1:] else "", item).model_fields
        hint = _suggestion(str(path[-1]), known) or f" The keys here are {', '.join(known)}."
        return Problem(key, f"unknown key.{hint}" + f" {_OPTIONS}" * (has_class and not path[1:]))
    if detail["type"] == "model_type" and path[0] != "reward":
        return Problem(key, "should be a block of keys.")
    if detail["type"] == "model_type":
        return Problem(key, "should be file.py:function, or {function: file.py:function, weight: 0.5}.")
    return Problem(key, f"{detail['msg'].removeprefix('Value error, ')}.")


def _suggestion(word: str, known: Iterable[str]) -> str:
    nearest = get_close_matches(word, sorted(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
