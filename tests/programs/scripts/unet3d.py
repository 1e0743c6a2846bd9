"""Segmentation of volumes, with layers that subclass Sequential."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.programs.shared import noise, same_weights


class SingleConv(nn.Sequential):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.add_module("conv", nn.Conv3d(in_channels, out_channels, 3, padding=1, padding_mode="replicate"))
        self.add_module("groupnorm", nn.GroupNorm(num_groups=2, num_channels=out_channels))
        self.add_module("ELU", nn.ELU(inplace=True))


class UNet3D(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoders = nn.ModuleList([SingleConv(1, 4), nn.Sequential(nn.MaxPool3d((1, 2, 2)), SingleConv(4, 8))])
        self.encoders.append(nn.Sequential(nn.AvgPool3d(2), SingleConv(8, 8), nn.ConvTranspose3d(8, 8, 2, 2)))
        self.decoders = nn.ModuleList(SingleConv(*sizes) for sizes in ((16, 8), (12, 4)))
        self.final_conv = nn.Conv3d(4, 2, 1)

    def forward(self, x):
        features = []
        for encoder in self.encoders:
            x = encoder(x)
            features.insert(0, x)
        for decoder, skip, mode in zip(self.decoders, features[1:], ("nearest", "trilinear"), strict=True):
            x = decoder(torch.cat((skip, F.interpolate(x, size=skip.size()[2:], mode=mode)), dim=1))
        return self.final_conv(x)


def by_channel(tensor):
    return tensor.permute((1, 0, *range(2, tensor.dim()))).contiguous().view(tensor.size(1), -1)


model = same_weights(UNet3D())
bce = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2.0, 3.0]).view(2, 1, 1, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, weight_decay=1e-5, amsgrad=True)
for step in range(3):
    volume = torch.from_numpy(noise(step, 2, 1, 5, 8, 10))
    target = torch.cat([volume > 0.5, volume < -0.5], 1).float()
    logits = model(volume)
    probabilities, flat = by_channel(nn.Sigmoid()(logits)), by_channel(target)
    dice = 2 * (probabilities * flat).sum(-1) / ((probabilities**2).sum(-1) + (flat * flat).sum(-1)).clamp(min=1e-6)
    loss = bce(logits, target) + 1.0 - torch.mean(dice)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

results = {"loss": loss, "dice": dice, **model.state_dict()}
