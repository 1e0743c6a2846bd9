"""A small classifier with a DataLoader, Adadelta and a step schedule."""

import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.optim as optim
from torch.optim.lr_scheduler import StepLR

from tests.programs.shared import labels, noise, same_weights


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 8, 3, 1)
        self.conv2 = nn.Conv2d(8, 16, 3, 1)
        self.dropout = nn.Dropout2d(0.0)
        self.fc1 = nn.Linear(16 * 5 * 5, 32)
        self.fc2 = nn.Linear(32, 10)

    def forward(self, x):
        x = F.relu(self.conv1(x))
        x = self.dropout(F.max_pool2d(F.relu(self.conv2(x)), 2))
        x = F.relu(self.fc1(x.view(-1, 400)))
        return F.log_softmax(self.fc2(F.dropout(x, training=False)), dim=1)


torch.manual_seed(1)
device = torch.device("cpu")
images, digits = torch.from_numpy(noise("images", 24, 1, 14, 14)), torch.from_numpy(labels("digits", 10, 24))
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, digits), batch_size=8)
model = same_weights(Net()).to(device)
optimizer = optim.Adadelta(model.parameters(), lr=1.0)
scheduler = StepLR(optimizer, step_size=1, gamma=0.7)

model.train()
for data, target in loader:
    data, target = data.to(device), target.to(device)
    optimizer.zero_grad()
    F.nll_loss(model(data), target).backward()
    optimizer.step()
    scheduler.step()

model.eval()
test_loss = correct = 0
with torch.no_grad():
    for data, target in loader:
        output = model(data)
        test_loss += F.nll_loss(output, target, reduction="sum").item()
        pred = output.argmax(dim=1, keepdim=True)
        correct += pred.eq(target.view_as(pred)).sum().item()
results = {"loss": test_loss / len(loader.dataset), "correct": correct, **model.state_dict()}
