"""Sub-pixel upscaling of a bicubic baseline."""

from math import log10

import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.nn.init as init

from tests.programs.shared import same_weights, uniform


class Net(nn.Module):
    def __init__(self, upscale_factor):
        super().__init__()
        self.relu = nn.ReLU()
        self.conv1 = nn.Conv2d(1, 16, (5, 5), (1, 1), (2, 2))
        self.conv2 = nn.Conv2d(16, 16, (3, 3), (1, 1), (2, 2), dilation=2)
        self.conv3 = nn.Conv2d(16, upscale_factor**2, (3, 3), (1, 1), (1, 1))
        self.pixel_shuffle = nn.PixelShuffle(upscale_factor)
        init.orthogonal_(self.conv1.weight, init.calculate_gain("relu"))

    def forward(self, x):
        detail = self.pixel_shuffle(self.conv3(self.relu(self.conv2(self.relu(self.conv1(x))))))
        return F.interpolate(x, scale_factor=3, mode="bicubic", align_corners=False) + 0.1 * detail


model = same_weights(Net(upscale_factor=3))
init.dirac_(model.conv2.weight)
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.01, initial_accumulator_value=1e-4)
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones=[1, 2], gamma=0.5)
for step in range(3):
    target = torch.tensor(uniform(step, 2, 1, 18, 21))
    output = model(F.interpolate(target, size=(6, 7), mode="area"))
    optimizer.zero_grad()
    (nn.L1Loss()(output, target) + nn.SmoothL1Loss(beta=0.1)(output, target)).backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    optimizer.step()
    scheduler.step()

results = {"psnr": 10 * log10(1 / nn.MSELoss()(output, target).item()), "output": output, **model.state_dict()}
