"""A speed-run classifier: a whitening first layer, cropping by masks, and test-time flips."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.shared import labels, noise, same_weights


class BatchNorm(nn.BatchNorm2d):
    def __init__(self, num_features, momentum=0.6, eps=1e-12):
        super().__init__(num_features, eps=eps, momentum=1 - momentum)
        self.weight.requires_grad = False


class Conv(nn.Conv2d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, kernel_size=3, padding="same", bias=False)

    def reset_parameters(self):
        super().reset_parameters()
        w = self.weight.data
        torch.nn.init.dirac_(w[: w.size(1)])


def init_whitening(layer, images):
    c, (h, w) = images.shape[1], layer.weight.shape[2:]
    patches = images.unfold(2, h, 1).unfold(3, w, 1).transpose(1, 3).reshape(-1, c, h, w).float()
    flat = patches.view(len(patches), -1)
    eigenvalues, eigenvectors = torch.linalg.eigh((flat.T @ flat) / len(flat), UPLO="U")
    scaled = (eigenvectors @ torch.diag(torch.rsqrt(eigenvalues + 5e-4)) @ eigenvectors.T).reshape(-1, c, h, w)
    layer.weight.data[:] = torch.cat((scaled, -scaled))


def crop(images, shifts, size):
    out = torch.empty((len(images), 3, size, size), device=images.device, dtype=images.dtype)
    for shift in range(-1, 2):
        mask = shifts == shift
        out[mask] = images[mask, :, 1 + shift : 1 + shift + size, 1 : 1 + size]
    return out


images = torch.tensor(noise("images", 24, 3, 9, 9)).to(memory_format=torch.channels_last)
targets = torch.tensor(labels("targets", 10, 24))
model = nn.Sequential(nn.Conv2d(3, 24, 2), nn.GELU(), Conv(24, 32), nn.MaxPool2d(2), BatchNorm(32), nn.GELU())
model.extend([nn.MaxPool2d(3), nn.Flatten(), nn.Linear(32, 10, bias=False)])
identity = model[2].weight[:24].sum().item()
same_weights(model)[0].weight.requires_grad = False
init_whitening(model[0], images)
model = torch.compile(model, disable=True)
optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.005, momentum=0.85, fused=True)
padded = crop(F.pad(images, (1,) * 4, "reflect"), torch.arange(24) % 3 - 1, 9)
padded = torch.where((torch.arange(24) % 2 == 0).view(-1, 1, 1, 1), padded.flip(-1), padded)
for step, indices in enumerate(torch.arange(24).flip(0).split(8)):
    F.cross_entropy(model(padded[indices]), targets[indices], label_smoothing=0.2, reduction="none").sum().backward()
    for group in optimizer.param_groups:
        group["lr"] = 0.005 * (1 - step / 4)
    optimizer.step()
    model.zero_grad()

with torch.no_grad():
    logits = torch.cat([0.5 * model.eval()(x) + 0.5 * model(x.flip(-1)) for x in images.split(10)])
results = {"identity": identity, "logits": logits, "accuracy": (logits.argmax(1) == targets).float().mean().item()}
