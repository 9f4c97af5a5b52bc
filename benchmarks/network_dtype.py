"""Simulates the error of a sum across nodes, for docs/scale.md. It runs no collective.

Every rank of nodes of eight has a bf16 gradient. The table gives the error's root mean square, as a
percentage of the exact sum's.
"""

import torch

NODE_SIZE = 8
NODE_COUNTS = (2, 8, 32, 128)
ELEMENTS = 1 << 13


def ring(terms: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As in NCCL's ring, where each rank adds its term to what has arrived, and rounds."""
    total = terms[0].to(dtype)
    for term in terms[1:]:
        total = total + term.to(dtype)
    return total


def round_stochastically(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    noise = torch.randint(1 << 16, values.shape, dtype=torch.int32, generator=generator)
    return ((values.view(torch.int32) + noise) >> 16 << 16).view(torch.float32)


def errors(nodes: int, shared: float) -> list[float]:
    """Each gradient is normal noise of its rank's own, plus `shared` times a common one."""
    generator = torch.Generator().manual_seed(nodes)
    own = torch.randn(nodes * NODE_SIZE, ELEMENTS, generator=generator)
    terms = (own + shared * torch.randn(ELEMENTS, generator=generator)).bfloat16()
    exact = terms.sum(0, dtype=torch.float64)

    sums = torch.stack([ring(node, torch.float32) for node in terms.split(NODE_SIZE)])
    sums[1:] = round_stochastically(sums[1:], generator)  # the owner is on the first node
    results = ring(sums, torch.float32), ring(terms, torch.bfloat16)
    return [float((result - exact).norm() / exact.norm()) for result in results]


def table() -> str:
    lines = [
        "| GPUs | Independent: ours | NCCL's bf16 ring | Half in common: ours | NCCL's bf16 ring |",
        "|--:|--:|--:|--:|--:|",
    ]
    for nodes in NODE_COUNTS:
        cells = [f"{error:.2%}" for shared in (0, 1) for error in errors(nodes, shared)]
        lines.append(f"| {nodes * NODE_SIZE:,} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
