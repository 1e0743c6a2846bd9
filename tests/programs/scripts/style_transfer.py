"""An image-to-image network trained on the Gram matrices of a frozen feature extractor."""

from collections import namedtuple

import torch

from tests.programs.shared import same_weights, uniform


class ConvLayer(torch.nn.Module):
    def __init__(self, in_channels, out_channels, kernel_size, stride, upsample=None):
        super().__init__()
        self.upsample = upsample
        self.pad = torch.nn.ReflectionPad2d(kernel_size // 2)
        self.conv2d = torch.nn.Conv2d(in_channels, out_channels, kernel_size, stride, bias=False)

    def forward(self, x):
        if self.upsample:
            x = torch.nn.functional.interpolate(x, mode="nearest", scale_factor=self.upsample)
        return self.conv2d(self.pad(x))


class Features(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.slice1, self.slice2 = torch.nn.Sequential(), layers[2:]
        for x in range(2):
            self.slice1.add_module(str(x), layers[x])
        for param in self.parameters():
            param.requires_grad = False

    def forward(self, x):
        h = self.slice1(x)
        return namedtuple("Outputs", ["low", "high"])(h, self.slice2(h))


def gram_matrix(y):
    (b, ch, h, w) = y.size()
    features = y.view(b, ch, w * h)
    return features.bmm(features.transpose(1, 2)) / (ch * h * w)


def normalize_batch(batch):
    mean = batch.new_tensor([0.485, 0.456, 0.406]).view(-1, 1, 1)
    return (batch.div_(2.0) - mean) / batch.new_tensor([0.229, 0.224, 0.225]).view(-1, 1, 1)


nn = torch.nn
vgg = nn.Sequential(
    nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.ReLU(True)
)
vgg = same_weights(Features(vgg))
transformer = nn.Sequential(
    ConvLayer(3, 8, 5, 2), nn.InstanceNorm2d(8, affine=True), nn.ReLU(), ConvLayer(8, 3, 3, 1, 2)
)
optimizer = torch.optim.Adam(same_weights(transformer).parameters(), 1e-3)
mse_loss = torch.nn.MSELoss()
style = torch.tensor(uniform("style", 3, 12, 12)).repeat(2, 1, 1, 1)
gram_style = [gram_matrix(y) for y in vgg(normalize_batch(style))]
for step in range(3):
    x = torch.tensor(uniform(step, 2, 3, 12, 12))
    optimizer.zero_grad()
    y = transformer(x.clone())
    variation = (y[:, :, 1:] - y[:, :, :-1]).abs().mean()
    features_y, features_x = vgg(normalize_batch(y)), vgg(normalize_batch(x))
    style_loss = 0.0
    for ft_y, gm_s in zip(features_y, gram_style, strict=True):
        style_loss += mse_loss(gram_matrix(ft_y), gm_s[: len(x), :, :])
    (mse_loss(features_y.high, features_x.high) + 10 * style_loss + variation).backward()
    optimizer.step()

results = {"style": style_loss, "image": y.detach().clone().clamp(0, 255), **transformer.state_dict()}
