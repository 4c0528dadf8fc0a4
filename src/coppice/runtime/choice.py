"""Chooses between this process and a cluster."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from coppice.checkpoints.format import Checkpoint
from coppice.config import Config
from coppice.config.placement import place
from coppice.errors import InputError
from coppice.models.loading import pick_device
from coppice.report import Console
from coppice.runtime.interface import Runtime, Sampler
from coppice.runtime.local import LocalRuntime, LocalSampler
from coppice.runtime.specs import Models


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


@contextmanager
def open_runtime(
    config: Config, models: Models, horizon: int, resumed: Checkpoint | None, console: Console
) -> Iterator[Runtime]:
    if not uses_ray(config, True):
        yield LocalRuntime(config, models, horizon, resumed)
        return
    from coppice.runtime.cluster import open_cluster
    from coppice.runtime.remote import RemoteRuntime

    with open_cluster(config, models, True, console) as cluster:
        yield RemoteRuntime(cluster, config, models, horizon, resumed)


@contextmanager
def open_sampler(config: Config, models: Models, console: Console) -> Iterator[Sampler]:
    if not uses_ray(config, False):
        yield LocalSampler(config, models)
        return
    from coppice.runtime.cluster import open_cluster
    from coppice.runtime.remote import RemoteSampler

    with open_cluster(config, models, False, console) as cluster:
        yield RemoteSampler(cluster, config, models)
