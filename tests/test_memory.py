import psutil
import pytest

from icnjax import memory
from icnjax.errors import TooLargeError

MIB = 2**20
CGROUP_V1_UNLIMITED = 2**63 - 4096


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)

    def write(membership, limits):
        for name, content in {"membership": membership, **limits}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": MIB}),
        ("0::/job/step", {"job/memory.max": MIB, "job/step/memory.max": "max"}),
        ("0::/pod/a:b", {"pod/memory.max": 2 * MIB, "pod/a:b/memory.max": MIB}),
        ("4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": MIB}),
        (
            "5:cpu:/other\n4:hugetlb,memory:/job",
            {
                "memory/memory.limit_in_bytes": CGROUP_V1_UNLIMITED,
                "memory/job/memory.limit_in_bytes": MIB,
                "memory/other/memory.limit_in_bytes": 1,
            },
        ),
    ],
    ids=["v2_container", "v2_ancestor", "v2_nested", "v1_container", "v1_job"],
)
def test_get_host_memory_bytes_returns_the_cgroup_limit(write_cgroup_files, membership, limits):
    write_cgroup_files(membership, limits)
    assert memory.get_host_memory_bytes() == MIB
    with pytest.raises(TooLargeError, match="container"):
        memory.check_memory_usage(2 * MIB, "The pool", "Lower pool_size.")


def test_get_host_memory_bytes_returns_physical_memory_without_a_limit(write_cgroup_files):
    physical_bytes = psutil.virtual_memory().total
    assert memory.get_host_memory_bytes() == physical_bytes
    limits = {"memory.max": "max", "memory/memory.limit_in_bytes": CGROUP_V1_UNLIMITED}
    write_cgroup_files("4:memory:/\n0::/", limits)
    assert memory.get_host_memory_bytes() == physical_bytes
