"""One small model under DDP and FSDP2, on any group."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard


def under_ddp(model, group, device):
    return nn.parallel.DistributedDataParallel(model, process_group=group)


def under_fsdp2(model, group, device):
    mesh = DeviceMesh.from_group(group, device)
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


class Trainer:
    """Each member trains on its share of one batch. Without a wrapper, one process takes it all."""

    def __init__(self, wrap, group, device, width=16, depth=2, rows=4):
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
        model = nn.Sequential(*blocks).to(device)
        self.batch = torch.randn(group.size() * rows, width).to(device)
        self.share = slice(group.rank() * rows, (group.rank() + 1) * rows)
        self.model = wrap(model, group, device) if wrap else model
        self.inputs = self.batch[self.share] if wrap else self.batch
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5)

    def step(self):
        """Gives the loss on this member's share."""
        self.optimizer.zero_grad()
        errors = (self.model(self.inputs) - self.inputs.sin()).square()
        errors.mean().backward()
        self.optimizer.step()
        return (errors[self.share] if self.inputs is self.batch else errors).detach().mean()
