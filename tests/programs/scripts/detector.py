"""A one-stage detection head: targets by indexing, boxes decoded in place, then non-maximum suppression."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.shared import labels, noise, same_weights, uniform

model = same_weights(nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.SiLU(inplace=True), nn.Conv2d(8, 2 * 8, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True)
anchors = torch.tensor([[2.0, 3.0], [4.0, 2.0]]).view(1, 2, 1, 1, 2)
grid = torch.stack(torch.meshgrid(torch.arange(4), torch.arange(4), indexing="xy"), 2).float()


def predict(images):
    return model(images).view(len(images), 2, 8, 4, 4).permute(0, 1, 3, 4, 2).contiguous()


for step in range(3):
    raw, boxes = predict(torch.tensor(noise(step, 2, 3, 8, 8))), torch.tensor(uniform(step, 5, 4))
    (image, anchor), classes = torch.tensor(labels(step, 2, 2, 5)), torch.tensor(labels(step, 3, 5))
    column, row = (boxes[:, :2] * 4).long().T
    matched, objectness = raw[image, anchor, row.clamp_(0, 3), column], torch.zeros_like(raw[..., 4])
    objectness[image, anchor, row, column] = 1
    smoothed = torch.full_like(matched[:, 5:], 0.05)
    smoothed[range(5), classes] = 0.9
    loss = torch.zeros(1)
    loss += F.smooth_l1_loss(matched[:, :4].sigmoid(), boxes, beta=0.1)
    loss += F.binary_cross_entropy_with_logits(raw[..., 4], objectness, pos_weight=torch.tensor([2.0]))
    loss += F.binary_cross_entropy_with_logits(matched[:, 5:], smoothed)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

with torch.no_grad():
    found = predict(torch.tensor(noise("test", 1, 3, 8, 8))).sigmoid_()
    found[..., :2] = (found[..., :2] + grid) * 2
    found[..., 2:4] *= 2 * anchors
    found = found.view(-1, 8)
low, high = found[:, :2] - found[:, 2:4] / 2, found[:, :2] + found[:, 2:4] / 2
area, order, kept = found[:, 2:4].prod(1), found[:, 4].argsort(descending=True), []
while order.numel():
    best, order = order[0], order[1:]
    kept.append(best.item())
    overlap = (torch.min(high[order], high[best]) - torch.max(low[order], low[best])).clamp(min=0).prod(1)
    order = order[overlap / (area[best] + area[order] - overlap) <= 0.3]
counts = torch.histc(found[kept, 5:].argmax(1).float(), bins=3, min=0, max=2)
results = {"loss": loss, "kept": kept, "boxes": found[kept], "counts": counts}
