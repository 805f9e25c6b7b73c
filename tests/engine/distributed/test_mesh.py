from itertools import chain, product

from hypothesis import given
from hypothesis import strategies as st

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.group import Group, Ranks
from nibble.engine.distributed.mesh import Mesh

sizes = st.integers(1, 4)


@given(sizes, sizes, sizes)
def test_attention_is_sharded_within_a_replica_and_experts_within_a_stage(pipeline, data, tensor):
    mesh = Mesh(pipeline, data, tensor)
    for groups in mesh.attention_groups, mesh.expert_groups:
        assert list(chain(*groups)) == list(range(mesh.world_size))
    places = product(range(pipeline), range(data), range(tensor))
    for rank, (_, replica, shard) in enumerate(places):
        experts = Group(replica * tensor + shard, data * tensor)
        expected = Ranks(
            Group(shard, tensor), experts, Group(replica, data), rank // (data * tensor)
        )
        assert Ranks.unconnected(mesh, rank) == expected
        assert [rank in members for members in mesh.replicas] == [i == replica for i in range(data)]


@given(sizes, sizes)
def test_a_configs_mesh_has_its_world_size(data, tensor):
    config = EngineConfig("model", data_parallel_size=data, tensor_parallel_size=tensor)
    assert Mesh.of(config).world_size == config.world_size == data * tensor


def test_only_gloo_keeps_collectives_out_of_cuda_graphs():
    nccl, gloo = Group(0, 2, backend="nccl"), Group(0, 2, backend="gloo")
    assert Ranks().capturable and Ranks(nccl, nccl).capturable
    assert not Ranks(nccl, gloo).capturable
