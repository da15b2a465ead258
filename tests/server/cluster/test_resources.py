"""What replicas ask for, with no Ray."""

import sys

import pytest

from radixserve.errors import LoadError
from radixserve.ops import host
from radixserve.server.cluster import resources
from radixserve.server.launch import serve
from radixserve.server.options import ServerOptions


def test_a_replica_asks_for_a_gpu_for_each_rank_only_on_cuda():
    nodes = [{"CPU": 2}, {"CPU": 2, "GPU": 8}]
    assert [resources.device_of(ServerOptions(), each) for each in (nodes, nodes[:1])] == ["cuda", "cpu"]
    assert resources.device_of(ServerOptions(kernels="avx2"), nodes) == "cpu"
    on_cuda = ServerOptions(device="cuda", dp_size=2, tp_size=4)
    assert resources.demands(on_cuda, nodes) == {"num_cpus": 1, "num_gpus": 4}
    assert resources.demands(ServerOptions(device="cpu", dp_size=5), nodes) == {
        "num_cpus": 0.5,
        "num_gpus": 0,
    }


@pytest.mark.parametrize("free", [64, 40])
def test_neighbours_divide_cores_and_memory_whatever_is_free_now(monkeypatch, free):
    monkeypatch.setattr(host, "usable_cores", lambda: 16)
    monkeypatch.setattr(host, "free_memory", lambda: free)
    options = ServerOptions(device="cpu", dp_size=8)
    own = resources.share_of_node(options, [{"CPU": 16}, {"CPU": 16}, {}], memory=64)
    assert own.threads == 4 and own.mem_fraction_static * free == pytest.approx(8)
    assert resources.share_of_node(options, [{"CPU": 16}] * 8, memory=64) == options


def test_paths_hold_in_another_folder_and_the_name_stays(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    monkeypatch.chdir(tmp_path)
    model, options = resources.with_absolute_paths("model", ServerOptions(cache_dir="cache"))
    assert (model, options.cache_dir) == (str(tmp_path / "model"), str(tmp_path / "cache"))
    assert options.served_model_name == "model" and resources.with_absolute_paths("a/b", options)[0] == "a/b"


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(LoadError, match=r"radixserve\[cluster\]"):
        serve("model", ServerOptions(dp_size=2))
