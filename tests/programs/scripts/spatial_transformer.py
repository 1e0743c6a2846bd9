"""A spatial transformer before a classifier with attention, trained with mixup and then averaged."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import SWALR, AveragedModel, get_ema_multi_avg_fn, update_bn
from torch.utils.checkpoint import checkpoint

from tests.programs.shared import labels, noise, same_weights


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.locate = nn.Sequential(nn.Conv2d(1, 4, 3), nn.MaxPool2d(2), nn.ReLU(True), nn.Flatten(), nn.Linear(36, 6))
        self.features = nn.Sequential(nn.Conv2d(1, 8, 3, 2, bias=False), nn.BatchNorm2d(8), nn.GELU())
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        theta = torch.eye(2, 3) + 0.1 * self.locate(x).view(-1, 2, 3)
        x = F.grid_sample(x, F.affine_grid(theta, x.size(), align_corners=False), align_corners=False)
        tokens = checkpoint(self.features, x, use_reentrant=False).flatten(2).transpose(1, 2)
        return self.head(F.scaled_dot_product_attention(tokens, tokens, tokens).mean(1))


model = same_weights(Net())
swa = AveragedModel(model)
ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scheduler = SWALR(optimizer, swa_lr=0.02, anneal_epochs=2)
loader = [(torch.tensor(noise(step, 4, 1, 8, 8)), torch.tensor(labels(step, 3, 4))) for step in range(3)]
rates = []
for x, y in loader:
    output = model(0.7 * x + 0.3 * x.flip(0))
    loss = 0.7 * F.cross_entropy(output, y) + 0.3 * F.cross_entropy(output, y.flip(0))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    rates += scheduler.get_last_lr()
    swa.update_parameters(model)
    ema.update_parameters(model)

update_bn(loader, swa)
results = {"rates": rates, "ema": ema.eval()(x), **swa.state_dict()}
