"""A residual network with mixup, label smoothing, a checkpoint and top-k accuracy."""

import torch
import torch.backends.cudnn as cudnn
import torch.nn as nn
import torch.nn.functional as F

from tests.programs.shared import labels, noise, same_weights


class Block(nn.Module):
    def __init__(self, in_planes, planes, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(in_planes, planes, kernel_size=3, stride=stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(planes)
        self.conv2 = nn.Conv2d(planes, planes, kernel_size=3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(planes)
        self.shortcut = nn.Sequential()
        if stride != 1 or in_planes != planes:
            self.shortcut = nn.Sequential(nn.Conv2d(in_planes, planes, 1, stride, bias=False), nn.BatchNorm2d(planes))

    def forward(self, x):
        out = F.relu(self.bn1(self.conv1(x)), inplace=True)
        out = self.bn2(self.conv2(out))
        out += self.shortcut(x)
        return F.relu(out, inplace=True)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*[Block(*config) for config in ((3, 16, 1), (16, 16, 1), (16, 32, 2))])
        self.linear = nn.Linear(32, 10)

    def forward(self, x):
        out = self.layers(x)
        out = F.avg_pool2d(out, out.size()[3])
        return self.linear(out.view(out.size(0), -1))


cudnn.benchmark = True
net = nn.DataParallel(same_weights(ResNet()))
criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4, nesterov=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=4)
for epoch in range(3):
    inputs, targets = torch.tensor(noise(epoch, 6, 3, 8, 8)), torch.tensor(labels(epoch, 10, 6))
    index = torch.arange(6).roll(1)
    outputs = net(0.7 * inputs + 0.3 * inputs[index, :])
    loss = 0.7 * criterion(outputs, targets) + 0.3 * criterion(outputs, targets[index])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    torch.save({"net": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "ckpt.pth")

checkpoint = torch.load("ckpt.pth", map_location="cpu")
restored = ResNet().eval()
restored.load_state_dict({key.replace("module.", ""): value for key, value in checkpoint["net"].items()})
_, pred = restored(inputs).topk(5, 1, True, True)
correct = pred.t().eq(targets.view(1, -1).expand_as(pred.t()))
results = {
    "loss": loss,
    "top5": correct[:5].reshape(-1).float().sum(0, keepdim=True).mul_(100 / 6),
    **checkpoint["net"],
}
