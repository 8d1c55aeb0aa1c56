"""The part of Megatron's parallel_state that the adapter relies on, with its faults.

It makes Megatron's 20 groups a rank through create_group, under the same descriptions. Its teardown
destroys one Gloo group and nothing else, and forgets to clear some globals.
"""

import functools

import torch.distributed as dist

import cohort

DESCRIPTIONS = {
    "gtp": "GTP_WEIGHT_REMAT_GROUP",
    "dp-cp": "DATA_PARALLEL_GROUP_WITH_CP",
    "dp": "DATA_PARALLEL_GROUP",
    "cp": "CONTEXT_PARALLEL_GROUP",
    "tp-pp": "MODEL_PARALLEL_GROUP",
    "tp": "TENSOR_MODEL_PARALLEL_GROUP",
    "pp": "PIPELINE_MODEL_PARALLEL_GROUP",
    "embedding": "EMBEDDING_GROUP",
    "position-embedding": "POSITION_EMBEDDING_GROUP",
    "tp-dp-cp": "TENSOR_AND_DATA_PARALLEL_GROUP_WITH_CP",
    "tp-dp": "TENSOR_AND_DATA_PARALLEL_GROUP",
    "tp-cp": "TENSOR_AND_CONTEXT_PARALLEL_GROUP",
    "egtp": "EXPERT_GTP_WEIGHT_REMAT_GROUP",
    "ep": "EXPERT_MODEL_PARALLEL_GROUP",
    "etp": "EXPERT_TENSOR_PARALLEL_GROUP",
    "etp-ep": "EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP",
    "etp-ep-pp": "EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP",
    "etp-ep-egtp-pp": "EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP_WITH_EGTP",
    "expert-dp": "EXPERT_DATA_PARALLEL_GROUP",
    "optimizer-instance": "INTRA_DISTRIBUTED_OPTIMIZER_INSTANCE_GROUP",
}

groups = {}
dp_gloo = None
expert_dp_gloo = None
_global_process_group_list = [None]  # The default group, and those that this rank is in.


def create_group(
    ranks=None,
    timeout=None,
    backend=None,
    pg_options=None,
    use_local_synchronization=False,
    group_desc=None,
):
    made = dist.new_group(
        ranks, timeout, backend, pg_options, use_local_synchronization, group_desc
    )
    if isinstance(made, dist.ProcessGroup):
        _global_process_group_list.append(made)
    return made


def update_pg_timeout(timeout, pg=None):
    for each in [pg] if pg else _global_process_group_list:
        dist.distributed_c10d._set_pg_timeout(timeout, each)


@functools.cache
def rank_lists(layout, kind):
    world = dist.get_world_size()
    found = {cohort.layout.members_of(layout, kind, rank, world) for rank in range(world)}
    return [list(ranks) for ranks in sorted(found) if ranks]


def initialize_model_parallel(layout="{tp: 2, pp: 2, etp: 1}", gloo=True, timeout=None):
    for kind, description in DESCRIPTIONS.items():
        for ranks in rank_lists(layout, kind):
            group = create_group(ranks, timeout=timeout, group_desc=description)
            if dist.get_rank() in ranks:
                groups[kind] = group
            if gloo and kind in ("dp", "expert-dp"):
                twin = create_group(ranks, backend="gloo", group_desc=description + "_GLOO")
                if dist.get_rank() in ranks:
                    globals()[kind.replace("-", "_") + "_gloo"] = twin


def destroy_model_parallel():
    global dp_gloo
    del _global_process_group_list[1:]
    if dp_gloo in dist.distributed_c10d._world.pg_map:
        dist.destroy_process_group(dp_gloo)
    dp_gloo = None
