"""A convolutional variational autoencoder, with an average of its weights."""

import copy

import torch
from torch import nn, optim
from torch.nn import functional as F

from tests.programs.shared import noise, same_weights, uniform


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1), nn.SiLU(), nn.Flatten(), nn.Linear(8 * 5 * 5, 12))
        self.decoder = nn.Sequential(
            nn.Linear(6, 8 * 5 * 5),
            nn.Unflatten(1, (8, 5, 5)),
            nn.Softplus(),
            nn.ConvTranspose2d(8, 1, 3, stride=2, padding=1, output_padding=1),
        )

    def forward(self, x, eps):
        mu, logvar = self.encoder(x).chunk(2, dim=-1)
        return torch.sigmoid(self.decoder(mu + eps * torch.exp(0.5 * logvar))), mu, logvar


model = same_weights(VAE())
average = copy.deepcopy(model).requires_grad_(False)
optimizer = optim.AdamW(model.parameters(), lr=1e-3)
for step in range(3):
    x = torch.as_tensor(uniform(step, 4, 1, 10, 10))
    optimizer.zero_grad()
    recon, mu, logvar = model(x, torch.as_tensor(noise(step, 4, 6)))
    bce = F.binary_cross_entropy(recon.view(-1, 100), x.view(-1, 100), reduction="sum")
    kld = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())
    (bce + kld).backward()
    optimizer.step()
    for kept, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        kept.lerp_(new, 0.25)

with torch.inference_mode():
    sample = average.decoder(torch.ones(2, 6)).sigmoid().cpu()
results = {"bce": bce, "kld": kld, "sample": sample, **average.state_dict()}
