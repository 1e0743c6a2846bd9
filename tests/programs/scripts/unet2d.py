"""Segmentation of images of odd size, with a Dice loss, clipping and the mixed-precision boilerplate."""

import torch
import torch.nn as nn
import torch.nn.functional as F

from tests.programs.shared import labels, noise, same_weights


def double_conv(in_channels, out_channels):
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
        nn.Conv2d(out_channels, out_channels, kernel_size=3, padding="same"),
        nn.PReLU(out_channels),
    )


class UNet(nn.Module):
    def __init__(self, n_classes):
        super().__init__()
        self.inc = double_conv(3, 8)
        self.down = nn.Sequential(nn.MaxPool2d(2), double_conv(8, 16))
        self.up = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
        self.conv = double_conv(24, 8)
        self.outc = nn.Conv2d(8, n_classes, kernel_size=1)

    def forward(self, x):
        x2 = self.inc(x)
        x1 = self.up(self.down(x2))
        dy, dx = x2.size()[2] - x1.size()[2], x2.size()[3] - x1.size()[3]
        x1 = F.pad(x1, [dx // 2, dx - dx // 2, dy // 2, dy - dy // 2])
        return self.outc(self.conv(torch.cat([x2, x1], dim=1)))


def dice_loss(input, target, epsilon=1e-6):
    input, target = input.flatten(0, 1), target.flatten(0, 1)
    inter = 2 * (input * target).sum(dim=(-1, -2))
    total = input.sum(dim=(-1, -2)) + target.sum(dim=(-1, -2))
    return 1 - ((inter + epsilon) / (torch.where(total == 0, inter, total) + epsilon)).mean()


device = torch.device("cpu")
model = same_weights(UNet(3)).to(memory_format=torch.channels_last)
optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-4, eps=1e-5, weight_decay=1e-8, momentum=0.9, foreach=True)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
scaler = torch.cuda.amp.GradScaler(enabled=False)
criterion = nn.CrossEntropyLoss(weight=torch.tensor([0.5, 1.0, 2.0]))
for step in range(3):
    images = torch.tensor(noise(step, 2, 3, 11, 13)).to(
        device=device, dtype=torch.float32, memory_format=torch.channels_last
    )
    masks = torch.tensor(labels(step, 3, 2, 11, 13)).to(device=device, dtype=torch.long)
    with torch.autocast(device.type, enabled=False):
        pred = model(images)
        loss = criterion(pred, masks)
        loss += dice_loss(F.softmax(pred, dim=1).float(), F.one_hot(masks, 3).permute(0, 3, 1, 2).float())
    optimizer.zero_grad(set_to_none=True)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()
    scheduler.step(-step)

results = {"loss": loss, "norm": norm, "lr": optimizer.param_groups[0]["lr"], **model.state_dict()}
