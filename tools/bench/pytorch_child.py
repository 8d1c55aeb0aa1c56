"""PyTorch's side of cohort-bench, which starts one for each rank and carries this text inside it.

Descriptor 3 brings a JSON list a line: a method of Side and its arguments. The answer is a line
that starts with "ok", "skip", "wrong" or "error".
"""

import json
import os
import traceback
from datetime import timedelta
from typing import Any

Kind = list[list[int]]  # The groups of one kind.


class WrongSum(Exception):
    pass


class Side:
    def __init__(self) -> None:
        import torch
        import torch.distributed as dist

        if not (dist.is_available() and dist.is_nccl_available() and torch.cuda.is_available()):
            raise ImportError(f"PyTorch {torch.__version__} has no NCCL or sees no GPU")
        self.torch: Any = torch
        self.dist: Any = dist
        self.store: Any = None
        self.groups: list[tuple[Any, list[int]]] = []

    def prepare(self, rank: int, size: int, device: int, seconds: float, split: bool) -> str:
        self.rank, self.size, self.split = rank, size, split
        self.timeout = timedelta(seconds=seconds)
        # On the emulated switch, the runtime sees only this rank's GPU.
        self.device = self.torch.device("cuda", device % self.torch.cuda.device_count())
        self.torch.cuda.set_device(self.device)
        nccl = ".".join(map(str, self.torch.cuda.nccl.version()))
        return f"PyTorch {self.torch.__version__} with NCCL {nccl}"

    def listen(self, host: str) -> str:
        self.store = self.dist.TCPStore(
            host, 0, self.size, is_master=True, timeout=self.timeout, wait_for_workers=False
        )
        return str(self.store.port)

    def connect(self, host: str, port: int, kinds: list[Kind]) -> None:
        self.kinds = kinds
        if self.store is None:
            self.store = self.dist.TCPStore(host, port, self.size, timeout=self.timeout)
        self.dist.init_process_group(
            "nccl",
            store=self.store,
            rank=self.rank,
            world_size=self.size,
            timeout=self.timeout,
            device_id=self.device if self.split else None,
        )

    def create(self) -> None:
        for kind in self.kinds:
            if not self.split:
                made = [(self.dist.new_group(ranks), ranks) for ranks in kind]
            elif any(len(ranks) > 1 for ranks in kind):
                group = self.dist.split_group(split_ranks=kind)
                made = [(group, ranks) for ranks in kind]
            else:
                continue  # A split would spend a communicator on one member.
            self.groups += [(group, ranks) for group, ranks in made if self.rank in ranks]

    def use(self, at_once: bool) -> None:
        used = [(group, ranks) for group, ranks in self.groups if len(ranks) > 1]
        sums = self.torch.full(
            (len(used),), self.rank + 1, dtype=self.torch.int32, device=self.device
        )
        works = [
            self.dist.all_reduce(sums[i : i + 1], group=group, async_op=at_once)
            for i, (group, _) in enumerate(used)
        ]
        if at_once:
            for work in works:
                work.wait()
        expected = [sum(ranks) + len(ranks) for _, ranks in used]
        if (got := sums.tolist()) != expected:
            raise WrongSum(f"the all-reduces gave {got}, not {expected}")

    def destroy(self) -> None:
        for group, _ in self.groups:
            self.dist.destroy_process_group(group)
        self.groups.clear()

    def stop(self) -> None:
        self.dist.destroy_process_group()


def main() -> None:
    side: Side | None = None
    missing = ""
    try:
        side = Side()
    except (ImportError, OSError) as error:
        missing = str(error)
    with open(3, encoding="utf-8") as requests:
        for line in requests:
            method, *arguments = json.loads(line)
            try:
                if side is None:
                    answer = f"skip {missing}"
                else:
                    answer = f"ok {getattr(side, method)(*arguments) or ''}"
            except WrongSum as error:
                answer = f"wrong {error}"
            except Exception as error:
                traceback.print_exc()
                answer = f"error {type(error).__name__} in {method}: {error}"
            os.write(3, answer.replace("\n", " ").encode() + b"\n")
    os._exit(0)  # After a failure, PyTorch's destructors may wait for peers that are gone.


if __name__ == "__main__":
    main()
