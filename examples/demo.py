"""`make demo`: train and certify a small ViT on scikit-learn's digits, and then predict a few of them."""

import sys

import numpy as np
from sklearn.datasets import load_digits

import eexit
from eexit.cli import main

SHOWN_ROWS = 5


def demo(folder: str, *options: str) -> int:
    if status := main(["fit", "--config", "demo", "--out", folder, *options]):
        return status
    digits = load_digits()
    images = [np.round(image * 255 / 16).astype(np.uint8) for image in digits.images[:SHOWN_ROWS]]
    print("\nThe first few digits:")
    for truth, prediction in zip(digits.target, eexit.load(folder)(images), strict=False):
        labels = ", ".join(prediction.set)
        print(f"  a {truth} gets the set {{{labels}}}, and stops after block {prediction.exit}")
    print(f"\nThe report is {folder}/report.html.")
    return 0


if __name__ == "__main__":
    sys.exit(demo(*sys.argv[1:]))
