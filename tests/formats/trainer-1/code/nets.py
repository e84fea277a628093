from torch import nn


def tiny(num_classes):
    return nn.Sequential(
        nn.Conv2d(3, 2, 3, 2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(18, num_classes)
    )
