"""Trains a small network on scikit-learn's handwritten digits, on the GPU if there is one."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import optim_gpu as og
from device import array_module

HIDDEN, BATCH, LR = 96, 128, 2e-2


def forward(xp: Any, params: dict[str, Any], images: Any) -> tuple[Any, Any]:
    """The hidden layer, and each digit's log-probability."""
    hidden = xp.maximum(images @ params["w1"] + params["b1"], 0)
    scores = hidden @ params["w2"] + params["b2"]
    scores -= scores.max(axis=1, keepdims=True)
    return hidden, scores - xp.log(xp.exp(scores).sum(axis=1, keepdims=True))


def loss_and_grads(xp: Any, params: dict[str, Any], images: Any, one_hot: Any) -> tuple[Any, dict[str, Any]]:
    hidden, log_p = forward(xp, params, images)
    d_scores = (xp.exp(log_p) - one_hot) / len(images)
    d_hidden = (d_scores @ params["w2"].T) * (hidden > 0)
    grads = {"w1": images.T @ d_hidden, "b1": d_hidden.sum(0), "w2": hidden.T @ d_scores, "b2": d_scores.sum(0)}
    return -(log_p * one_hot).sum(), grads


def train(xp: Any, epochs: int) -> float:
    """Return the accuracy on images that took no part in training."""
    digits = load_digits()
    images = (digits.data / 16).astype(np.float32)
    x, x_test, y, y_test = train_test_split(images, digits.target, stratify=digits.target, random_state=0)
    x, x_test, one_hot = xp.asarray(x), xp.asarray(x_test), xp.asarray(np.eye(10, dtype=np.float32)[y])

    rng = np.random.default_rng(0)
    weights = {
        name: xp.asarray(rng.normal(0, (2 / rows) ** 0.5, (rows, columns)), np.float32)
        for name, rows, columns in (("w1", 64, HIDDEN), ("w2", HIDDEN, 10))
    }
    biases = {"b1": xp.zeros(HIDDEN, np.float32), "b2": xp.zeros(10, np.float32)}
    params = weights | biases

    opt = og.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0.0}], weight_decay=0.05)
    print(f"Training on {len(x)} images with the {opt.backend} backend")
    accuracy = 0.0
    for epoch in range(epochs):
        opt.lr = LR * (1 - epoch / epochs)
        order, total = xp.asarray(rng.permutation(len(x))), 0.0
        for start in range(0, len(x), BATCH):
            batch = order[start : start + BATCH]
            loss, grads = loss_and_grads(xp, params, x[batch], one_hot[batch])
            opt.step(grads)
            total += loss
        accuracy = float((forward(xp, params, x_test)[1].argmax(axis=1) == xp.asarray(y_test)).mean())
        print(f"epoch {epoch + 1:2}/{epochs}  loss {float(total) / len(x):.4f}  held-out accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="use NumPy even if there is a GPU")
    train(np if parser.parse_args().cpu else array_module(), epochs=15)
