"""A mobile-style backbone, partly frozen, with a new head that is distilled from a teacher."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from tests.programs.shared import labels, noise, same_weights


class ConvNormActivation(nn.Sequential):
    def __init__(self, cin: int, cout: int, size: int, stride: int = 1, groups: int = 1, act=nn.Hardswish) -> None:
        norm = partial(nn.BatchNorm2d, eps=0.001, momentum=0.01)
        super().__init__(
            nn.Conv2d(cin, cout, size, stride, size // 2, groups=groups, bias=False), norm(cout), act(True)
        )
        self.out_channels = cout


class SqueezeExcitation(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Conv2d(channels, 4, 1), nn.Conv2d(4, channels, 1)

    def forward(self, input: Tensor) -> Tensor:
        return F.hardsigmoid(self.fc2(F.relu6(self.fc1(F.adaptive_avg_pool2d(input, 1)))), inplace=True) * input


def build(classes):
    model = nn.Sequential()
    blocks = (
        ConvNormActivation(3, 16, 3, 2, act=nn.ReLU6),
        ConvNormActivation(16, 16, 5, groups=16),
        SqueezeExcitation(16),
    )
    model.features = nn.Sequential(*blocks)
    model.pool = nn.Sequential(nn.AdaptiveMaxPool2d((1, 1)), nn.Flatten(1))
    model.fc = nn.Linear(16, classes)
    return same_weights(model)


teacher, model = build(10).eval(), build(4)
torch.save(teacher.state_dict(), "pretrained.pt")
state = torch.load("pretrained.pt", weights_only=True)
missing, unexpected = model.load_state_dict({k: v for k, v in state.items() if not k.startswith("fc.")}, strict=False)
for param in model.features[0].parameters():
    param.requires_grad_(False)
for module in model.features[:1].modules():
    if isinstance(module, _BatchNorm):
        module.eval()

groups = [
    {"params": filter(lambda p: p.requires_grad, model.features.parameters()), "lr": 0.01},
    {"params": model.fc.parameters()},
]
optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=[0.01, 0.1], total_steps=8)
for batch in range(6):
    x, y = torch.tensor(noise(batch, 4, 3, 12, 12)), torch.tensor(labels(batch, 4, 4))
    with torch.no_grad():
        soft = F.softmax(teacher(x)[:, :4] / 2, dim=1)
    logits = model(x)
    loss = F.kl_div(F.log_softmax(logits / 2, dim=1), soft, reduction="batchmean") + F.cross_entropy(
        logits, y, ignore_index=3
    )
    (loss / 2).backward()
    if batch % 2:
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

results = {"loss": loss, "missing": len(missing), "unexpected": len(unexpected), **model.state_dict()}
