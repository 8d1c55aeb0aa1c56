"""A plain PyTorch job that makes subgroups in cycles, and forgets or destroys them.

cohort-watch -- torchrun --standalone --nproc_per_node=2 torch_groups.py [--forget]
"""

import argparse
import os

import torch
import torch.distributed as dist


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forget", action="store_true", help="never destroy the subgroups")
    parser.add_argument("--cycles", type=int, default=13)
    options = parser.parse_args()

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if torch.cuda.device_count() < ranks:
        # Ranks may share one GPU only if NCCL takes each for a host of its own.
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(1, device="cuda"))

    for _ in range(options.cycles):
        everyone = dist.new_group(list(range(ranks)))
        alone, _ = dist.new_subgroups(group_size=1)
        for group in (everyone, alone):
            value = torch.ones(1, device="cuda")
            dist.all_reduce(value, group=group)
            assert value.item() == dist.get_world_size(group)
        if not options.forget:
            dist.destroy_process_group(everyone)
            dist.destroy_process_group(alone)

    dist.destroy_process_group()
    print(f"rank {rank} finished")


if __name__ == "__main__":
    main()
