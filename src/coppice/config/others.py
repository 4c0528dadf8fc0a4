"""PPO's critic and distillation's teacher, whose blocks are read as `policy` is."""

import re
from contextlib import AbstractContextManager
from functools import partial

from coppice.config.ignored import BACKEND_ONLY, expand, unselected_blocks
from coppice.config.interpolation import resolve
from coppice.config.policy import DtensorConfig, MegatronConfig, PolicyConfig
from coppice.config.refusals import DORMANT, refused
from coppice.config.rules import policy_conflicts
from coppice.config.schema import TEACHER_KEYS, Config
from coppice.config.tree import Tree, key_of, leaves, merged, within
from coppice.config.validation import validate
from coppice.config.wording import reworded, rewording
from coppice.errors import Problem


def other_model(
    name: str, block: object, config: Config
) -> tuple[PolicyConfig | None, list[Problem], list[str]]:
    """The typed block, its problems and its ignored keys. It reads what the policy wrote, at that length."""
    if not isinstance(block, dict):
        return None, [Problem(name, "should be a block of keys, such as {model_name: MODEL}.")], []
    own: Tree = {key: value for key, value in block.items() if key != "generation"}
    fixed = {
        "max_total_sequence_length": config.policy.generation.max_model_len,
        "reward_model_cfg": {"enabled": name == "value"},
    }
    tree, derived, problems = resolve({"policy": merged(own, fixed)}, "grpo")
    typed, invalid = validate(tree)
    problems += [problem for problem in invalid if problem.key not in derived]
    keys = [key_of(("policy", *path)) for path, _ in leaves(block)]
    if name == "teacher":
        idle = [key for key in keys if not within(key, *(f"policy.{each}" for each in TEACHER_KEYS))]
        plain = {"dtensor_cfg": DtensorConfig(), "megatron_cfg": MegatronConfig()}
        typed = typed.model_copy(update={"policy": typed.policy.model_copy(update=plain)})
    else:
        problems += [*refused(tree, unselected_blocks(tree)), *policy_conflicts(typed.policy)]
        unused = [*expand(BACKEND_ONLY), *expand(DORMANT), *unselected_blocks(tree), "policy.generation"]
        idle = [key for key in keys if within(key, *unused)]
    rename = partial(_as_key_of, name)
    return typed.policy, [reworded(each, rename) for each in problems], list(map(rename, idle))


def speaking_for(name: str) -> AbstractContextManager[None]:
    """Errors raised within name that block's keys, in place of the policy's."""
    return rewording(partial(_as_key_of, name))


def _as_key_of(name: str, text: str) -> str:
    return re.sub(r"(?<![\w/-])policy\.(?=\w)", f"{name}.", text)
