"""The networks that models.py times. Each is built from the `torch` it is given: PyTorch itself, or microdl."""

import sys
import types


def from_timm(name, torch):
    """A network from timm's own source."""
    if torch.__name__ == "microdl":
        torch.as_torch()
    else:  # torchvision's C++ ops do not load beside PyTorch's CPU build, and timm needs none of them
        for module in ("torchvision._meta_registrations", "torchvision._autograd_registrations"):
            sys.modules[module] = types.ModuleType(module)
    import timm

    return timm.create_model(name, num_classes=10, drop_rate=0.0)  # the frameworks would draw different masks


def unit(torch, inputs, outputs, kernel=3, stride=1, groups=1, activation="ReLU", rank=2):
    """A convolution, a batch norm and an activation."""
    nn = torch.nn
    convolution = getattr(nn, f"Conv{rank}d")(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    last = getattr(nn, activation)(inplace=True) if activation else nn.Identity()
    return nn.Sequential(convolution, getattr(nn, f"BatchNorm{rank}d")(outputs), last)


def skipped(torch, *layers):
    class Skipped(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x) + x

    return Skipped(*layers)


def classifier(torch, layers, width):
    nn = torch.nn
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def perceptron(torch):
    nn = torch.nn
    return nn.Sequential(*(layer for _ in range(2) for layer in (nn.Linear(64, 64), nn.ReLU())), nn.Linear(64, 10))


def mnist_net(torch):
    nn = torch.nn
    features = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(64 * 12 * 12, 128), nn.ReLU(), nn.Linear(128, 10))


def resnet9(torch):
    layers = [unit(torch, 3, 64)]
    for width in (128, 256, 512):
        layers += [unit(torch, width // 2, width), torch.nn.MaxPool2d(2)]
        if width != 256:
            layers.append(skipped(torch, unit(torch, width, width), unit(torch, width, width)))
    return classifier(torch, layers, 512)


def resnet20(torch):
    layers = []
    for inputs, width in ((3, 16), (16, 32), (32, 64)):
        layers.append(unit(torch, inputs, width, stride=1 if inputs == 3 else 2))
        for _ in range(3):
            block = skipped(torch, unit(torch, width, width), unit(torch, width, width, activation=None))
            layers += [block, torch.nn.ReLU()]
    return classifier(torch, layers, 64)


def mobilenet(torch):
    layers = [unit(torch, 3, 24, activation="ReLU6")]
    for inputs, outputs in ((24, 24), (24, 32), (32, 32), (32, 64), (64, 64)):
        hidden, stride = 6 * inputs, 1 if inputs == outputs else 2
        block = [
            unit(torch, inputs, hidden, 1, activation="ReLU6"),
            unit(torch, hidden, hidden, 3, stride, hidden, "ReLU6"),
            unit(torch, hidden, outputs, 1, activation=None),
        ]
        layers += [skipped(torch, *block)] if stride == 1 else block
    return classifier(torch, layers, 64)


def generator(torch):
    nn = torch.nn
    layers = [nn.ConvTranspose2d(100, 256, 4, bias=False)]
    for inputs, outputs in ((256, 128), (128, 64), (64, 3)):
        layers += [nn.BatchNorm2d(inputs), nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=outputs == 3)]
    return nn.Sequential(*layers, nn.Tanh())


def unet3d(torch):
    nn = torch.nn

    def double(inputs, outputs):
        return nn.Sequential(unit(torch, inputs, outputs, rank=3), unit(torch, outputs, outputs, rank=3))

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.middle, self.up = double(1, 16), double(16, 32), double(32, 16)
            self.pool, self.grow, self.head = nn.MaxPool3d(2), nn.ConvTranspose3d(32, 16, 2, 2), nn.Conv3d(16, 2, 1)

        def forward(self, x):
            fine = self.down(x)
            coarse = self.grow(self.middle(self.pool(fine)))
            return self.head(self.up(torch.cat([fine, coarse], 1)))

    return UNet()


def strided_resnet(torch, widths=(32, 64, 128, 256), imagenet=False):
    """ResNet-18, by default at half its width and with a stem for small images."""
    nn, F = torch.nn, torch.nn.functional

    class Block(nn.Module):
        def __init__(self, inputs, width):
            super().__init__()
            stride = width // inputs
            self.conv1, self.norm1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
            self.conv2, self.norm2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
            self.shortcut = unit(torch, inputs, width, 1, stride, activation=None) if stride > 1 else nn.Identity()

        def forward(self, x):
            y = self.norm2(self.conv2(F.relu(self.norm1(self.conv1(x)))))
            y += self.shortcut(x)
            return F.relu(y)

    layers = [unit(torch, 3, widths[0], 7, 2), nn.MaxPool2d(3, 2, 1)] if imagenet else [unit(torch, 3, widths[0])]
    for inputs, width in zip((widths[0], *widths), widths, strict=False):
        layers += [Block(inputs, width), Block(width, width)]
    return classifier(torch, layers, widths[-1])


def resnet18(torch):
    return strided_resnet(torch, (64, 128, 256, 512), imagenet=True)


def group_norm_unet(torch):
    nn, F = torch.nn, torch.nn.functional

    class Stage(nn.Module):
        def __init__(self, inputs, width):
            super().__init__()
            self.conv1, self.norm1 = nn.Conv2d(inputs, width, 3, padding=1), nn.GroupNorm(8, width)
            self.conv2, self.norm2 = nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(8, width)

        def forward(self, x):
            return F.silu(self.norm2(self.conv2(F.silu(self.norm1(self.conv1(x))))))

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.ModuleList([Stage(3, 32), Stage(32, 64)])
            self.middle = Stage(64, 128)
            self.up = nn.ModuleList([Stage(192, 64), Stage(96, 32)])
            self.head = nn.Conv2d(32, 10, 1)

        def forward(self, x):
            skips = []
            for stage in self.down:
                skips.append(stage(x))
                x = F.max_pool2d(skips[-1], 2)
            x = self.middle(x)
            for stage in self.up:
                x = stage(torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), skips.pop()], 1))
            return self.head(x)

    return UNet()


def squeeze_excite_net(torch):
    nn, F = torch.nn, torch.nn.functional

    class Block(nn.Module):
        def __init__(self, inputs, width):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
            self.squeeze, self.excite = nn.Linear(width, width // 4), nn.Linear(width // 4, width)

        def forward(self, x):
            y = F.gelu(self.norm(self.conv(x)))
            y = y * torch.sigmoid(self.excite(F.gelu(self.squeeze(y.mean((2, 3))))))[:, :, None, None]
            return x + y if x.shape == y.shape else y

    layers = [Block(3, 32), Block(32, 32)]
    for width in (64, 128):
        layers += [nn.AvgPool2d(2), Block(width // 2, width), Block(width, width)]
    return classifier(torch, layers, 128)


def convnext(torch):
    """Nearly all matrix products, which leave no multiplications to save."""
    nn, F = torch.nn, torch.nn.functional

    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.mix, self.norm = nn.Conv2d(width, width, 7, padding=3, groups=width), nn.LayerNorm(width)
            self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x):
            pixels = self.norm(self.mix(x).permute(0, 2, 3, 1))
            return x + self.narrow(F.gelu(self.widen(pixels))).permute(0, 3, 1, 2)

    layers = []
    for inputs, width in ((3, 48), (48, 96), (96, 192)):
        layers += [nn.Conv2d(inputs, width, 2, 2), Block(width), Block(width)]
    return classifier(torch, layers, 192)
