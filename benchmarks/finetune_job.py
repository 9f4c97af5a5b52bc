"""Fine-tunes distilgpt2 with FSDP2, on the text of Python's language reference."""

from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

MODEL = "distilbert/distilgpt2"


def passages(tokens: int) -> torch.Tensor:
    """The text as rows of this many tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prose = " ".join(word for topic in topics.values() for word in topic.split())
    ids = torch.tensor(tokenizer(prose, verbose=False)["input_ids"])
    return ids.unfold(0, tokens, tokens)


class Job:
    """One rank's part of a run. Nothing here knows which backend the group has."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, text: torch.Tensor) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        # Without dropout, so that two runs in one process can be compared step by step.
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
        # DTensor takes meshes that differ only in their groups for equal.
        name = f"group{group.group_name}"
        mesh = DeviceMesh.from_group(group, device.type, mesh_dim_names=(name,))
        for block in self.model.transformer.h:
            fully_shard(block, mesh=mesh)
        fully_shard(self.model, mesh=mesh)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-5, fused=True)
        self._rows = text[group.rank() :: group.size()].to(device)
        self.losses: list[float] = []

    def step(self) -> None:
        row = self._rows[len(self.losses) % len(self._rows)].unsqueeze(0)
        loss = self.model(row, labels=row, use_cache=False).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.losses.append(loss.item())
