"""A conditional critic with a gradient penalty, in the style of early PyTorch."""

import numpy as np
import torch
import torch.autograd as autograd
import torch.nn as nn
from torch.autograd import Variable

from tests.programs.shared import labels, noise, same_weights, uniform

Tensor = torch.FloatTensor
shape = (1, 8, 8)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4, int(np.prod(shape)))
        self.model = nn.Sequential(
            nn.Conv2d(2, 8, 3, 2, 1, bias=False),
            nn.InstanceNorm2d(8, affine=True),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(8, 8, 3, padding=1),
            nn.LayerNorm([8, 4, 4]),
            nn.ELU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(32, 1),
        )

    def forward(self, img, label):
        return self.model(torch.cat((img, self.embedding(label).view(img.shape[0], *shape)), 1))


critic = same_weights(Critic())
optimizer = torch.optim.RMSprop(critic.parameters(), lr=1e-3, eps=1e-4)
for step in range(3):
    real, fake = (Variable(torch.from_numpy(noise((kind, step), 5, *shape)).type(Tensor)) for kind in ("real", "fake"))
    label = Variable(torch.LongTensor(labels(step, 4, 5)))
    alpha = Tensor(uniform(step, 5, 1, 1, 1).astype(np.float64))
    mixed = (alpha * real.data + (1 - alpha) * fake.data).requires_grad_(True)
    ones = Variable(Tensor(real.shape[0], 1).fill_(1.0), requires_grad=False)
    gradients = autograd.grad(
        outputs=critic(mixed, label),
        inputs=mixed,
        grad_outputs=ones,
        create_graph=True,
        retain_graph=True,
        only_inputs=True,
    )[0]
    penalty = ((gradients.view(gradients.size(0), -1).norm(2, dim=1) - 1) ** 2).mean()
    loss = -torch.mean(critic(real, label)) + torch.mean(critic(fake, label)) + 10 * penalty
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for p in critic.parameters():
        p.data.clamp_(-1.05, 1.05)

results = {"penalty": penalty, "loss": loss, **critic.state_dict()}
