"""usage: torch_job.py destroy|drop. A PyTorch job that knows nothing of Cohort."""

import os
import sys

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("nccl")
ones = torch.ones(64, 64, device="cuda")
total = ones @ ones
dist.all_reduce(total)
assert total[0, 0].item() == 64 * dist.get_world_size()
if sys.argv[1] == "destroy":
    dist.destroy_process_group()
else:
    dist.barrier()
    os._exit(0)
