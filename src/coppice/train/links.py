"""Process groups: among the training ranks, and from the first of them to the samplers."""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import Tensor, distributed

from coppice.train.gathering import buckets, whole

COLLECTIVE_DEADLINE = timedelta(hours=1)
MEETING_DEADLINE, SENDING_DEADLINE = timedelta(minutes=1), timedelta(minutes=10)

Address = tuple[str, int]


def use_interface(ip: str) -> None:
    """gloo would go by the host's name, which often stands for loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == ip for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if ip == "127.0.0.1":
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def host_store(ip: str) -> Any:
    """Where ranks meet. It listens on that address alone, where torch's own would listen on all."""
    listener = socket.create_server((ip, 0), family=socket.getaddrinfo(ip, 0)[0][0], backlog=4096)
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        ip, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join_ranks(address: Address, rank: int, ranks: int, device: torch.device) -> None:
    store = distributed.PrefixStore("ranks", distributed.TCPStore(*address))
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=ranks, timeout=COLLECTIVE_DEADLINE
    )


class Broadcast:
    """From member 0 to the others. It is apart from the ranks' group, so a sampler can be replaced."""

    def __init__(self, address: Address, name: str, member: int, members: int, device: torch.device) -> None:
        store = distributed.PrefixStore(name, distributed.TCPStore(*address, timeout=MEETING_DEADLINE))
        self._group: Any
        if device.type == "cuda":
            # Without this, a lost member would end the process in place of raising an error.
            os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
            nccl: Any = distributed.ProcessGroupNCCL
            self._group = nccl(store, member, members, SENDING_DEADLINE)
        else:
            self._group = distributed.ProcessGroupGloo(store, member, members, MEETING_DEADLINE)
        self._device = device
        self.share(torch.zeros(1, device=device))

    def share(self, flat: Tensor) -> None:
        options = distributed.BroadcastOptions()
        options.rootRank, options.timeout = 0, SENDING_DEADLINE
        try:
            self._group.broadcast([flat], options).wait()
        except RuntimeError:
            self.close()  # or those who wait for this member would do so until their deadline
            raise

    def close(self) -> None:
        if group := vars(self).pop("_group", None):
            group.abort()  # NCCL's way. gloo hangs up when its group is freed

    @torch.no_grad()
    def receive(self, weights: Mapping[str, Tensor]) -> None:
        for names in buckets(weights):
            sizes = [weights[name].numel() for name in names]
            self.share(flat := torch.empty(sum(sizes), device=self._device))
            for name, part in zip(names, flat.split(sizes), strict=True):
                weights[name].copy_(part.view_as(weights[name]))


def send(weights: Mapping[str, Tensor], device: torch.device, link: Broadcast | None) -> bool:
    """Every rank gathers, to the end, even if a sampler is lost on the way. Returns whether all was sent."""
    for names in buckets(weights):
        parts = [whole(weights[name], device).flatten() for name in names]
        sending, link = link, None
        if sending:
            with suppress(RuntimeError):
                sending.share(torch.cat(parts))
                link = sending
    return link is not None
