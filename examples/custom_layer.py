"""Write an op and a layer of your own, check the derivatives, and train with them.

The op is the Snake activation, x + sin(ax)^2 / a, of Ziyin, Hartwig and Ueda (2020). The layer learns one frequency a
for each channel.
"""

import argparse
import math

import microdl
from microdl import nn, optim
from microdl.autograd import Op, gradcheck, gradgradcheck
from microdl.nn import functional as F

# The kernel works on arrays: xp is NumPy or CuPy. Each rule turns the result's gradient g into one input's, and names
# the values that it needs saved. Rules use tensor operations, so forward mode and higher orders follow from them.
snake = Op(
    "snake",
    lambda xp, x, a: x + xp.sin(a * x) ** 2 / a,
    x=lambda g, x, a: g * (1 + microdl.sin(2 * a * x)),
    a=lambda g, x, a, result: g * (x * microdl.sin(2 * a * x) - (result - x)) / a,
    definition=lambda x, a: x + microdl.sin(a * x) ** 2 / a,  # optional: what ONNX export writes for it
)


class Snake(nn.Module):
    """The activation for signals (N, channels, length)."""

    def __init__(self, channels):
        super().__init__()
        self.log_frequency = nn.Parameter(microdl.zeros(channels, 1))  # a logarithm, so that a stays positive

    def forward(self, x):
        return snake(x, self.log_frequency.exp())


def check_derivatives():
    """Compare the rules with finite differences, which need float64. A wrong rule raises."""
    x = microdl.randn(2, 3, 4, dtype=microdl.float64, requires_grad=True)
    a = microdl.empty(3, 1, dtype=microdl.float64).uniform_(0.5, 2).requires_grad_()
    gradcheck(snake, (x, a), check_forward_ad=True)
    gradgradcheck(snake, (x, a))
    print("gradcheck passed: reverse mode, forward mode and second order")


def train(steps, device):
    """Teach a small network to raise a tone by an octave, which no linear filter can do."""
    model = nn.Sequential(nn.Conv1d(1, 8, 5, padding="same"), Snake(8), nn.Conv1d(8, 1, 1)).to(device)
    optimizer = optim.Adam(model.parameters(), lr=0.02)
    for step in range(1, steps + 1):
        angles = 2 * math.pi * microdl.rand(16, 1, 1, device=device) + 0.3 * microdl.arange(64, device=device)
        loss = F.mse_loss(model(angles.cos()), (2 * angles).cos())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, steps) or step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, metavar="N", help="training steps (default: 200)")
    parser.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    args = parser.parse_args()
    microdl.manual_seed(0)
    check_derivatives()
    train(args.steps, args.device)


if __name__ == "__main__":
    main()
