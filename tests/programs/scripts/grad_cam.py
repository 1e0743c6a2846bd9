"""Adversarial training, then Grad-CAM and guided backpropagation through hooks."""

from collections import OrderedDict

import torch
import torch.nn as nn
import torch.nn.functional as F

from tests.programs.shared import labels, same_weights, uniform

features = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, ceil_mode=True), nn.Conv2d(8, 8, 3), nn.ReLU()
)
model = nn.Sequential(
    OrderedDict(features=features, pool=nn.AdaptiveAvgPool2d(2), flat=nn.Flatten(), fc=nn.Linear(32, 5))
)
optimizer = torch.optim.SGD(same_weights(model).parameters(), lr=0.05)
for step in range(3):
    data, target = torch.tensor(uniform(step, 4, 3, 14, 14)), torch.tensor(labels(step, 5, 4))
    data.requires_grad = True
    F.cross_entropy(model(data), target).backward()
    perturbed = torch.clamp(data + 0.03 * data.grad.data.sign(), 0, 1)
    model.zero_grad()
    F.cross_entropy(model(perturbed.detach()), target).backward()
    optimizer.step()

maps, gradients, handles = {}, {}, []
for name, module in model.eval().named_modules():
    handles.append(module.register_forward_hook(lambda m, i, out, key=name: maps.update({key: out.detach()})))
    if isinstance(module, nn.Conv2d):
        handles.append(
            module.register_backward_hook(lambda m, i, out, key=name: gradients.update({key: out[0].detach()}))
        )
logits = model(data)
probs, ids = F.softmax(logits, dim=1).sort(dim=1, descending=True)
one_hot = torch.zeros_like(logits).scatter_(1, ids[:, [0]], 1.0)
logits.backward(gradient=one_hot, retain_graph=True)
cam = torch.mul(maps["features.3"], F.adaptive_avg_pool2d(gradients["features.3"], 1)).sum(dim=1, keepdim=True)
cam = F.interpolate(F.relu(cam), data.shape[2:], mode="bilinear", align_corners=False).view(4, -1)
cam -= cam.min(dim=1, keepdim=True)[0]
cam /= cam.max(dim=1, keepdim=True)[0] + 1e-3
for handle in handles:
    handle.remove()

for name, module in features._modules.items():
    if isinstance(module, nn.ReLU):
        features._modules[name] = nn.ReLU()
        features._modules[name].register_full_backward_hook(lambda m, grad_in, grad_out: (F.relu(grad_in[0]),))
data.grad = None
model(data).backward(one_hot)
results = {"cam": cam, "guided": data.grad, "first layer": gradients["features.0"], **maps, **model.state_dict()}
