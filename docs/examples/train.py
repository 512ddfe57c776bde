"""Train a small MoE language model on made-up sums, beside a plain PyTorch copy of it.

    python docs/examples/train.py
    torchrun --nproc-per-node 2 docs/examples/train.py

Under torchrun each rank takes a share of the batch and of the experts.
"""

import argparse
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import moe

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, BATCH = 64, 64, 8, 2, 64
ALPHABET = "0123456789+=;"
LINES = [f"{a}+{b}={a + b:02};" for a in range(10) for b in range(10)]
TEXT = torch.tensor([[ALPHABET.index(character) for character in line] for line in LINES])


class PlainMoE(nn.Module):
    """Every expert on every token, with a weight of zero where it was not picked."""

    def __init__(self, layer: moe.MoELayer) -> None:
        super().__init__()
        self.router, self.gate_up, self.down = layer.router.weight, *layer.experts.weights()

    def forward(self, x: Tensor, return_stats: bool) -> tuple[Tensor, moe.RouterStats]:
        logits = F.linear(x, self.router).float()
        best, ids = logits.topk(TOP_K)
        weights = torch.zeros_like(logits).scatter(-1, ids, best.softmax(-1))
        gate, up = torch.einsum("bth,eih->btei", x, self.gate_up).chunk(2, -1)
        out = torch.einsum("btei,ehi->bth", F.silu(gate) * up * weights[..., None], self.down)
        counts = F.one_hot(ids.flatten(), EXPERTS).sum(0)
        balance = EXPERTS * (counts / counts.sum() * logits.softmax(-1).mean((0, 1))).sum()
        return out, moe.RouterStats(balance, logits.logsumexp(-1).square().mean(), counts)


class Model(nn.Module):
    """One transformer block. `text` [batch, length] -> the prediction loss, and the router's."""

    def __init__(self, ep_group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(len(ALPHABET), HIDDEN)
        self.positions = nn.Parameter(torch.randn(TEXT.shape[1] - 1, HIDDEN))
        self.attention = nn.Linear(HIDDEN, 3 * HIDDEN)
        self.head = nn.Linear(HIDDEN, len(ALPHABET))
        self.moe = moe.MoELayer(
            HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, ep_group=ep_group, ep_mode="all_to_all"
        )

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor]:
        x = self.embedding(text[:, :-1]) + self.positions
        heads = self.attention(F.rms_norm(x, [HIDDEN])).unflatten(2, (3, 4, -1))
        attended = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        out, stats = self.moe(F.rms_norm(x, [HIDDEN]), return_stats=True)
        loss = F.cross_entropy(self.head(x + out).flatten(0, 1), text[:, 1:].flatten())
        return loss, 0.01 * stats.balance_loss + 0.001 * stats.z_loss


def learn(model: Model, steps: int, group: dist.ProcessGroup | None = None) -> Iterator[float]:
    """Yields each step's loss."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    on_gpu = torch.cuda.is_available()
    model.to(device := "cuda" if on_gpu else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        batch = TEXT[torch.randint(len(TEXT), (BATCH,), generator=generator)]
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            loss, router_loss = model(batch[rank::ranks].to(device))
        ((loss + router_loss) / ranks).backward()
        loss = loss.detach() / ranks
        if group is not None:  # The layer has already summed its own gradients over the ranks.
            others = [p.grad for n, p in model.named_parameters() if not n.startswith("moe.")]
            for tensor in (loss, *others):
                dist.all_reduce(tensor, group=group)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def train(steps: int, group: dist.ProcessGroup | None = None) -> Iterator[tuple[float, float]]:
    """Each step's loss with `MoELayer`, and with plain PyTorch in one process."""
    plain = Model()
    plain.moe = PlainMoE(plain.moe)
    return zip(learn(Model(group), steps, group), learn(plain, steps), strict=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    if distributed := "RANK" in os.environ:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    for step, (ours, plain) in enumerate(train(steps, dist.group.WORLD), 1):
        if (step % 20 == 0 or step in (1, steps)) and os.environ.get("RANK", "0") == "0":
            print(f"step {step:4}   MoELayer {ours:.4f}   plain PyTorch {plain:.4f}")
    if distributed:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
