"""The cluster functions in one process, with mocks in place of JAX's distributed runtime."""

import json
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

from icnjax import cluster
from icnjax.cluster import communication, gpus
from icnjax.errors import UsageError


@pytest.fixture
def connect_with_mocks(monkeypatch):
    """Connects one process, given a string of one-letter GPU UUIDs for each process."""

    def connect(coordinator, uuids_by_process, process_id):
        store = {
            f"icnjax/gpus/{other_id}": json.dumps([list(uuids), False])
            for other_id, uuids in enumerate(uuids_by_process)
            if other_id != process_id
        }
        client = SimpleNamespace(
            key_value_set=store.__setitem__, blocking_key_value_get=lambda key, timeout: store[key]
        )
        process_count = len(uuids_by_process)
        state = SimpleNamespace(client=client, process_id=process_id, num_processes=process_count)
        monkeypatch.setattr(gpus, "global_state", state)
        monkeypatch.setattr(gpus, "_list_gpu_uuids", lambda: list(uuids_by_process[process_id]))
        updates = {}
        with (
            mock.patch.object(jax.distributed, "initialize") as initialize,
            mock.patch.object(jax.config, "update", updates.__setitem__),
        ):
            cluster.connect(coordinator, process_count, process_id)
        return SimpleNamespace(updates=updates, arguments=initialize.call_args.kwargs)

    return connect


@pytest.mark.parametrize("coordinator", ["auto", "127.0.0.1:7100"])
@pytest.mark.parametrize(
    ("uuids_by_process", "expected_indices"),
    [
        (["abcd", "efgh"], ["0,1,2,3", "0,1,2,3"]),
        (["ab", "ab", "cd", "cd"], ["0", "1", "0", "1"]),
        (["abcd", "efgh", "abcd", "efgh"], ["0,1", "0,1", "2,3", "2,3"]),
        (["a", "b", "c"], ["0", "0", "0"]),
        (["abcde", "abcde", "fghi"], ["0,1", "2,3", "0,1"]),
    ],
    ids=["one_per_host", "one_per_gpu", "interleaved_hosts", "isolated_gpus", "unequal_hosts"],
)
def test_connect_divides_the_gpus_of_each_host(
    connect_with_mocks, coordinator, uuids_by_process, expected_indices
):
    for process_id, expected in enumerate(expected_indices):
        updates = connect_with_mocks(coordinator, uuids_by_process, process_id).updates
        assert updates["jax_cuda_visible_devices"] == expected
        assert updates["jax_enable_compilation_cache"] is False


def test_connect_rejects_more_processes_than_gpus_on_every_process(connect_with_mocks):
    for process_id in range(3):
        with pytest.raises(UsageError, match="needs its own GPU, but process 1"):
            connect_with_mocks("auto", ["a", "b", "b"], process_id)


def test_connect_keeps_the_gpu_selection_of_the_user(connect_with_mocks, monkeypatch):
    monkeypatch.setenv("JAX_LOCAL_DEVICE_IDS", "1")
    assert "jax_cuda_visible_devices" not in connect_with_mocks("auto", ["ab", "ab"], 0).updates


def test_connect_to_an_address_disables_detection_and_keeps_the_cpu_cache(connect_with_mocks):
    result = connect_with_mocks("127.0.0.1:7100", ["", ""], 1)
    assert result.updates == {"jax_enable_preemption_service": False}
    assert result.arguments == {
        "coordinator_address": "127.0.0.1:7100",
        "coordinator_bind_address": "127.0.0.1:7100",
        "num_processes": 2,
        "process_id": 1,
        "cluster_detection_method": "deactivate",
    }


@pytest.mark.parametrize(("priorities", "expected_index"), [([-1, 3, 3], 1), ([2, 2, -1], 0)])
def test_run_on_primary_sends_the_result_of_the_elected_process_in_chunks(
    monkeypatch, priorities, expected_index
):
    sent_arrays, unread_arrays = [], []

    def broadcast(array, is_source):
        if is_source:
            sent_arrays.append(array)
            return array.astype(np.uint32)
        received = unread_arrays.pop(0)
        assert received.shape == array.shape
        return received.astype(np.uint32)

    monkeypatch.setattr(communication, "_MAX_BROADCAST_BYTES", 64)
    monkeypatch.setattr(communication, "_primary_index", 0)
    monkeypatch.setattr(jax, "process_count", lambda: 3)
    monkeypatch.setattr(multihost_utils, "broadcast_one_to_all", broadcast)
    monkeypatch.setattr(multihost_utils, "process_allgather", lambda value: np.array(priorities))
    content = np.random.default_rng(0).bytes(1000)
    for process_index in (expected_index, 2):
        monkeypatch.setattr(jax, "process_index", lambda index=process_index: index)
        unread_arrays[:] = sent_arrays
        cluster.elect_primary_process(priorities[process_index])
        result = cluster.run_on_primary(lambda: (jax.process_index(), content))
        assert result == (expected_index, content)
    assert max(array.nbytes for array in sent_arrays) == 64
    assert unread_arrays == []
