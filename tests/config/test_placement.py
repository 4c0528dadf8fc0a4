import random

import pytest

import coppice
from coppice.config import load_recipe
from coppice.config.placement import place
from coppice.errors import InputError

OWN = "policy.generation.colocated.resources"
RM = "env.reward_model.resources"


def overrides(cluster, generation=None, scoring=None, entry="default"):
    def devices(pair):
        return "{{num_nodes: {}, gpus_per_node: {}}}".format(*("null" if x is None else x for x in pair))

    found = [f"cluster={devices(cluster)}"]
    if generation:
        found += ["policy.generation.colocated.enabled=false", f"{OWN}={devices(generation)}"]
    if scoring:
        found += [f"data.{entry}.env_name=reward_model", f"{RM}={devices(scoring)}"]
    return [*found, "data.train.data_path=a.jsonl", "data.validation.data_path=b.jsonl"]


def planned(*arguments, more=()):
    found = coppice.check("grpo", overrides=[*overrides(*arguments), *more], config_only=True)
    assert found["ok"], found["errors"]
    return [tuple(found["resources"][role].values()) for role in ("train", "generation", "reward_model")]


@pytest.mark.parametrize(
    ("cluster", "generation", "scoring", "expected"),
    [
        ((1, 8), None, None, [(1, 8), (1, 8), (0, 0)]),
        ((1, 8), None, (1, 2), [(1, 6), (1, 6), (1, 2)]),
        ((4, 8), None, None, [(4, 8), (4, 8), (0, 0)]),
        ((4, 8), None, (1, 2), [(3, 8), (3, 8), (1, 2)]),
        ((1, 8), (None, 3), None, [(1, 5), (1, 3), (0, 0)]),
        ((1, 8), (1, 3), (1, 1), [(1, 4), (1, 3), (1, 1)]),
        ((2, 8), (None, 3), (1, 1), [(1, 5), (1, 3), (1, 1)]),
        ((4, 8), (1, 8), None, [(3, 8), (1, 8), (0, 0)]),
        ((5, 8), (2, 8), (1, 4), [(2, 8), (2, 8), (1, 4)]),
        ((1, 1), None, (1, 1), [(1, 1), (1, 1), (1, 1)]),
    ],
)
def test_each_role_gets_the_devices_that_nemo_rl_would_give_it(cluster, generation, scoring, expected):
    assert planned(cluster, generation, scoring) == expected


@pytest.mark.parametrize("entry", ["train", "validation", "default"])
def test_a_reward_model_has_devices_wherever_it_is_named(entry):
    assert planned((1, 4), None, (1, 1), entry) == [(1, 3), (1, 3), (1, 1)]


def test_a_reward_model_shares_without_resources_and_has_nothing_if_unused():
    assert planned((1, 4), more=["data.default.env_name=reward_model"]) == [(1, 4)] * 3
    assert planned((1, 4), more=[f"{RM}.gpus_per_node=2"]) == [(1, 4), (1, 4), (0, 0)]


@pytest.mark.parametrize(
    ("cluster", "generation", "scoring", "key", "words"),
    [
        ((1, 2), None, (1, 2), f"{RM}.gpus_per_node", "take 2 and cluster.gpus_per_node is 2"),
        ((1, 2), None, (2, 1), f"{RM}.num_nodes", "is 2, but cluster.num_nodes is 1"),
        ((2, 8), None, (2, 1), f"{RM}.num_nodes", "take 2 and cluster.num_nodes is 2"),
        ((2, 4), None, (1, 8), f"{RM}.gpus_per_node", "is 8, but cluster.gpus_per_node is 4"),
        ((1, 8), (None, None), None, f"{OWN}.gpus_per_node", "is needed"),
        ((1, 8), (2, 4), None, f"{OWN}.num_nodes", "have one node"),
        ((1, 8), (None, 8), None, f"{OWN}.gpus_per_node", "takes 8 and cluster.gpus_per_node is 8"),
        ((1, 8), (1, 6), (1, 2), f"{OWN}.gpus_per_node", "2 of them for reward models"),
        ((1, 1), (1, 1), None, f"{OWN}.gpus_per_node", "colocated.enabled=true"),
        ((2, 8), (None, 8), None, f"{OWN}.num_nodes", "is needed"),
        ((2, 8), (0, 8), None, f"{OWN}.num_nodes", "is needed"),
        ((2, 8), (1, 4), None, f"{OWN}.gpus_per_node", "cluster.gpus_per_node, 8"),
        ((2, 8), (1, None), None, f"{OWN}.gpus_per_node", "is null"),
        ((3, 8), (2, 8), (1, 1), f"{OWN}.num_nodes", "leaves training nothing"),
    ],
)
def test_a_plan_that_cannot_work_names_the_key(problems, cluster, generation, scoring, key, words):
    assert words in problems("grpo", *overrides(cluster, generation, scoring))[key]


@pytest.mark.parametrize(
    ("recipe", "key"),
    [
        ("grpo", "policy.dtensor_cfg.tensor_parallel_size"),
        ("sft", "policy.dtensor_cfg.context_parallel_size"),
        ("ppo", "value.dtensor_cfg.tensor_parallel_size"),
    ],
)
def test_parallel_sizes_divide_the_training_devices_and_all_errors_come_at_once(problems, recipe, key):
    found = problems(recipe, "cluster.gpus_per_node=6", f"{key}=4", f"{recipe}.max_num_steps=0")
    assert set(found) == {key, f"{recipe}.max_num_steps"}
    assert "training has 6" in found[key]


def test_any_plan_that_is_accepted_fits_its_cluster_and_trains():
    draw, accepted = random.Random(0), 0
    for _ in range(80):
        cluster = draw.randint(1, 4), draw.choice([1, 2, 4])
        generation, scoring = (
            draw.choice([None, (draw.randint(1, 2), draw.choice([1, 2, 4]))]) for _ in "ab"
        )
        try:
            placement = place(load_recipe("grpo", overrides(cluster, generation, scoring)).config)
        except InputError:
            continue
        accepted += 1
        assert len(placement.nodes) == cluster[0]
        assert max(map(len, placement.nodes)) == cluster[1]
        assert placement.count("train") > 0
        assert placement.count("generation") == (generation[0] * generation[1] if generation else 0)
    assert accepted > 20
