"""Subclassed layers, a layer scale, a function with its own backward, and a home-made optimizer."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.shared import labels, noise, same_weights


class LayerNorm2d(nn.LayerNorm):
    def forward(self, x):
        x = F.layer_norm(x.permute(0, 2, 3, 1), self.normalized_shape, self.weight, self.bias, self.eps)
        return x.permute(0, 3, 1, 2)


class StandardizedConv(nn.Conv2d):
    def forward(self, x):
        var, mean = torch.var_mean(self.weight, dim=[1, 2, 3], keepdim=True, unbiased=False)
        weight = (self.weight - mean) / torch.sqrt(var + 1e-5)
        return F.conv2d(x, weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, grad_output):
        (x,) = ctx.saved_tensors
        gate = torch.sigmoid(x)
        return grad_output * gate * (1 + x * (1 - gate))


class Block(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dwconv = nn.Conv2d(dim, dim, kernel_size=7, padding=3, groups=dim)
        self.mlp = nn.Sequential(
            nn.LayerNorm(dim, eps=1e-6), nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim)
        )
        self.layer_scale = nn.Parameter(torch.ones(dim, 1, 1) * 1e-6)

    def forward(self, input):
        result = self.layer_scale * torch.permute(self.mlp(self.dwconv(input).movedim(1, -1)), [0, 3, 1, 2])
        result += input
        return Swish.apply(result)


class NormalizedMomentum(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if "buffer" not in state:
                    state["buffer"] = torch.zeros_like(p.grad)
                state["buffer"].mul_(0.6).add_(p.grad)
                p.data.add_(state["buffer"] / (state["buffer"].norm() + 1e-3), alpha=-group["lr"])


model = nn.Sequential(StandardizedConv(3, 12, 4, 4), LayerNorm2d(12), Block(12), Block(12), nn.Conv2d(12, 5, 1))
for m in model.modules():
    if isinstance(m, (nn.Conv2d, nn.Linear)):
        nn.init.trunc_normal_(m.weight, std=0.02)
optimizer = NormalizedMomentum(same_weights(model).parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 3)
for step in range(3):
    logits = model(torch.tensor(noise(step, 3, 3, 20, 20))).mean([-2, -1])
    loss = F.cross_entropy(logits, F.one_hot(torch.tensor(labels(step, 5, 3)), 5) * 0.9 + 0.02)
    loss.backward()
    optimizer.step()
    scheduler.step()
    model.zero_grad(set_to_none=True)

results = {"loss": loss, **model.state_dict()}
