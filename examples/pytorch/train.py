"""Trains a small classifier, whose whole step is replayed from a graph.

    python -m examples.pytorch.train

On the CPU every call runs eagerly.
"""

import torch
from torch import nn

import infinirt_core as rt

STEPS = 300


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    centres = torch.randn(10, 32, device=device)

    @rt.graphed
    def step(points: torch.Tensor, labels: torch.Tensor) -> float:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(points), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        value: float = loss.item()
        return value

    for number in range(STEPS):
        labels = torch.randint(10, (64,), device=device)
        loss = step(centres[labels] + torch.randn(64, 32, device=device), labels)
        if number % 100 == 0 or number == STEPS - 1:
            print(f"step {number}: loss {loss:.3f}")
    print(step.stats())


if __name__ == "__main__":
    main()
