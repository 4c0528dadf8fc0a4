"""Chooses between this process and a cluster."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import Any

from coppice.checkpoints.format import Checkpoint
from coppice.config import Config
from coppice.config.placement import place
from coppice.errors import InputError
from coppice.models.loading import pick_device
from coppice.report import Console
from coppice.runtime.interface import Runtime, Sampler
from coppice.runtime.local import LocalRuntime, LocalSampler
from coppice.runtime.specs import Models
from coppice.runtime.vllm import VllmSampler, beside, with_engine


def uses_ray(config: Config, training: bool) -> bool:
    """One device does without, unless it is on the cluster that RAY_ADDRESS names or FSDP2 has to offload."""
    offloads = training and config.offloads and pick_device().type != "cpu"
    if not (offloads or place(config, training).count() > 1):
        return bool(os.environ.get("RAY_ADDRESS") and find_spec("ray"))
    if not find_spec("ray"):
        need = "CPU offload" if offloads else "more than one device"
        remedy = "Install it with pip install '.[ray]', or set cluster.gpus_per_node=1 cluster.num_nodes=1"
        raise InputError.at("cluster", f"{need} needs Ray. {remedy}")
    return True


def has_gpu(cluster: Any = None) -> bool:
    return bool(cluster.seats[0].options["num_gpus"]) if cluster else pick_device().type == "cuda"


@contextmanager
def open_runtime(
    config: Config, models: Models, horizon: int, resumed: Checkpoint | None, console: Console
) -> Iterator[Runtime]:
    if not uses_ray(config, True):
        config = with_engine(config, models, True, has_gpu(), console)
        runtime = LocalRuntime(config, models, horizon, resumed)
        if config.policy.generation.backend != "vllm":
            yield runtime
            return
        with closing(beside(runtime, models)) as runtime.generator:
            yield runtime
        return
    from coppice.runtime.cluster import open_cluster
    from coppice.runtime.remote import RemoteRuntime

    with open_cluster(config, models, True, console) as cluster:
        config = with_engine(config, models, True, has_gpu(cluster), console)
        yield RemoteRuntime(cluster, config, models, horizon, resumed)


@contextmanager
def open_sampler(config: Config, models: Models, console: Console) -> Iterator[Sampler]:
    if not uses_ray(config, False):
        config = with_engine(config, models, False, has_gpu(), console)
        if config.policy.generation.backend != "vllm":
            yield LocalSampler(config, models)
            return
        sampler = VllmSampler(config, models)
        with closing(sampler.generator):
            yield sampler
        return
    from coppice.runtime.cluster import open_cluster
    from coppice.runtime.remote import RemoteSampler

    with open_cluster(config, models, False, console) as cluster:
        config = with_engine(config, models, False, has_gpu(cluster), console)
        yield RemoteSampler(cluster, config, models)
