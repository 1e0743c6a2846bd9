"""One epoch of MNIST, data loading included. Prints the seconds and the test accuracy.

python benchmarks/epoch.py {microdl,torch} FOLDER

microdl goes through its dataset, transforms and Trainer. PyTorch gets a bare loop at its best: images that are
tensors already, channels-last weights and a fused optimizer.
"""

import importlib
import sys
import time

import networks

import microdl
from microdl.vision import datasets, transforms

MEAN, STD = 0.13, 0.31


def main(framework, folder):
    torch, data = (importlib.import_module(framework + part) for part in ("", ".utils.data"))
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    train, test = (datasets.MNIST(folder, split, transform, download=True) for split in (True, False))

    def as_tensors(dataset):
        images = (torch.tensor(dataset.data.numpy()).unsqueeze(1) / 255 - MEAN) / STD
        return data.TensorDataset(images, torch.tensor(dataset.targets.numpy()))

    torch.manual_seed(0)
    model, loss = networks.mnist_net(torch), torch.nn.CrossEntropyLoss()
    if torch is microdl:
        trainer = microdl.Trainer(model, torch.optim.Adam(model.parameters()), loss, progress=False)
        start = time.perf_counter()
        trainer.fit(data.DataLoader(train, 64, shuffle=True), epochs=1)
    else:
        optimizer = torch.optim.Adam(model.to(memory_format=torch.channels_last).parameters(), fused=True)
        loader = data.DataLoader(as_tensors(train), 64, shuffle=True)
        start = time.perf_counter()
        for images, labels in loader:
            optimizer.zero_grad()
            loss(model(images), labels).backward()
            optimizer.step()
    seconds = time.perf_counter() - start

    with torch.no_grad():
        right = sum((model(x).argmax(1) == y).sum().item() for x, y in data.DataLoader(as_tensors(test), 100))
    print(seconds, right / len(test))


if __name__ == "__main__":
    main(*sys.argv[1:])
