"""Recovers an image from a blurred, noisy copy, on the GPU if there is one, and saves a picture.

Pixels lie between 0 and 1. Keeping them there with `bounds` removes much of the ringing.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import optim_gpu as og
from device import array_module

EVALUATIONS = 100  #: Without bounds, many more would fit the noise.


def reconstruct(blurred: Any, blur: Any, bounds: tuple[float, float] | None) -> Any:
    """Minimise ‖blur·image·blur − blurred‖² with L-BFGS."""

    def evaluate(image: Any) -> tuple[Any, Any]:
        misfit = blur @ image @ blur - blurred
        return (misfit * misfit).sum(), 2 * (blur @ misfit @ blur)

    image = blurred.copy()
    og.minimize(evaluate, image, bounds=bounds, max_evaluations=EVALUATIONS)
    return image


def run(xp: Any, picture: Path) -> dict[str, float]:
    """Return each image's root mean square error."""
    digits = load_digits().images[:16].reshape(4, 4, 8, 8).transpose(0, 2, 1, 3).reshape(32, 32)
    truth = np.pad(np.kron(digits > 7, np.ones((3, 3))), 4)
    weights = np.exp(-((np.arange(len(truth))[:, None] - np.arange(len(truth))) ** 2) / (2 * 2.5**2))
    blur = weights / weights.sum(axis=1).max()
    blurred = blur @ truth @ blur + np.random.default_rng(0).normal(0, 0.005, truth.shape)

    images = {"original": truth, "blurred": blurred}
    for name, bounds in (("without bounds", None), ("with bounds", (0.0, 1.0))):
        found = reconstruct(xp.asarray(blurred, np.float32), xp.asarray(blur, np.float32), bounds)
        images[name] = found if xp is np else found.get()
    errors = {name: float(np.sqrt(np.mean((image - truth) ** 2))) for name, image in images.items()}

    figure = Figure(figsize=(12, 3.3), layout="constrained")
    for axes, (name, image) in zip(figure.subplots(1, len(images)), images.items(), strict=True):
        axes.imshow(image, cmap="gray", vmin=0, vmax=1)
        axes.set(title=f"{name}, error {errors[name]:.3f}", xticks=[], yticks=[])
    figure.savefig(picture)
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="use NumPy even if there is a GPU")
    parser.add_argument("--out", type=Path, default=Path("deblur.png"), help="where the picture goes")
    arguments = parser.parse_args()
    for title, error in run(np if arguments.cpu else array_module(), arguments.out).items():
        print(f"{title:15} error {error:.3f}")
    print(f"Wrote {arguments.out}")
