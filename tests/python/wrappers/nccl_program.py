"""A program that knows only NCCL. It writes down what it sees, and what ran in its place."""

import json
import os
import sys
from pathlib import Path


def main():
    torch_came_first = "torch" in sys.modules
    import torch
    import torch.distributed as dist

    rank, device = int(os.environ["RANK"]), "cpu"
    if torch.cuda.is_available():
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if torch.cuda.device_count() < 2:
            os.environ["NCCL_HOSTID"] = f"rank{rank}"
    dist.init_process_group("nccl")
    shard = torch.empty(1, device=device)
    dist.reduce_scatter_tensor(shard, torch.tensor([1.0, 2.0], device=device) * 10**rank)
    seen = {
        "arguments": sys.argv[1:],
        "torch_came_first": torch_came_first,
        "backend": dist.get_backend(),
        "shard": shard.item(),
        "paths": sys.modules["fsdp_backend"].report()["paths"],
    }
    Path(f"rank{rank}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
