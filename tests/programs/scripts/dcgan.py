"""A generator and a discriminator trained in turn."""

import torch
import torch.nn as nn
import torch.nn.parallel
import torch.optim as optim
import torch.utils.data

from tests.programs.shared import noise, same_weights


def weights_init(m):
    if m.__class__.__name__.find("BatchNorm") != -1:
        m.weight.data.fill_(0.9)
        torch.nn.init.zeros_(m.bias)


netG = nn.Sequential(
    nn.ConvTranspose2d(8, 16, 4, 1, 0, bias=False),
    nn.BatchNorm2d(16),
    nn.ReLU(True),
    nn.ConvTranspose2d(16, 3, 4, 2, 1, bias=False),
    nn.Tanh(),
)
netD = nn.Sequential(
    nn.Conv2d(3, 16, 4, 2, 1, bias=False),
    nn.BatchNorm2d(16),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(16, 1, 4, 1, 0, bias=False),
    nn.Sigmoid(),
)
same_weights(netG).apply(weights_init)
same_weights(netD).apply(weights_init)
criterion = nn.BCELoss()
optimizerD = optim.Adam(netD.parameters(), lr=2e-3, betas=(0.5, 0.999))
optimizerG = optim.Adam(netG.parameters(), lr=2e-3, betas=(0.5, 0.999))

for step in range(3):
    netD.zero_grad()
    real = torch.tensor(noise(step, 6, 3, 8, 8)).tanh()
    label = torch.full((real.size(0),), 1, dtype=real.dtype, device=real.device)
    errD_real = criterion(netD(real).view(-1, 1).squeeze(1), label)
    errD_real.backward()
    fake = netG(torch.tensor(noise(f"z{step}", 6, 8, 1, 1)))
    label.fill_(0)
    errD_fake = criterion(netD(fake.detach()).view(-1), label)
    errD_fake.backward()
    optimizerD.step()

    netG.zero_grad()
    label.fill_(1)
    errG = criterion(netD(fake).view(-1), label)
    errG.backward()
    optimizerG.step()

results = {"errD": errD_real + errD_fake, "errG": errG.item(), "fake": fake}
results.update(nn.ModuleDict({"G": netG, "D": netD}).state_dict())
