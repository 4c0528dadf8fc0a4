from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch

from coppice.train import links

CPU = torch.device("cpu")


@pytest.mark.parametrize("lost", [1, 2])
def test_no_sampler_goes_on_waiting_for_weights_when_another_is_lost(lost, monkeypatch):
    monkeypatch.setattr(links, "SENDING_DEADLINE", timedelta(seconds=60))
    store, weights = links.host_store("127.0.0.1"), {"weight": torch.zeros(8)}
    with ThreadPoolExecutor(3) as threads:
        members = [
            *threads.map(lambda x: links.Broadcast(("127.0.0.1", store.port), "a", x, 3, CPU), range(3))
        ]
        members[lost].close()
        receiving = threads.submit(lambda: [list(links.receive(members[3 - lost], CPU)) for _ in range(1000)])
        assert not all(links.send([weights], CPU, members[0]) for _ in range(1000))
        assert "Timed out" not in str(receiving.exception(30).__cause__)
