"""Causal dilated 1-D convolutions over tokens, with attention pooling and a triplet loss."""

import torch
import torch.nn as nn
import torch.nn.functional as F

from tests.programs.shared import labels, same_weights


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8, padding_idx=0)
        self.convs = nn.ModuleList([nn.Conv1d(8, 16, 3, dilation=2**i) for i in range(3)])
        self.norm = nn.BatchNorm1d(8, momentum=None, affine=False)
        self.query = nn.Parameter(torch.zeros(2, 8))
        self.register_buffer("position", torch.linspace(0, 3, 12).sin())

    def forward(self, tokens):
        x = self.embed(tokens).transpose(1, 2) + self.position
        for conv in self.convs:
            x = x + F.glu(conv(F.pad(x, (2 * conv.dilation[0], 0))), dim=1)
        scores = torch.einsum("hc,bct->bht", self.query, self.norm(x)).masked_fill(tokens[:, None] == 0, float("-inf"))
        return F.normalize((scores.softmax(-1) @ x.mT).flatten(1), p=2, dim=1)


model = same_weights(Encoder())
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5, dampening=0.1)
for step in range(3):
    tokens = torch.tensor(labels(step, 20, 9, 12))
    tokens[::2, -3:] = 0
    anchor, positive, negative = model(tokens).split(3)
    loss = nn.TripletMarginLoss()(anchor, positive, negative) - F.cosine_similarity(anchor, positive).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

results = {"loss": loss, "embeddings": model.eval()(tokens), **model.state_dict()}
