"""Recovers a complex object from diffraction intensities, on the GPU if there is one, and saves a picture.

Several speckled beams light the object, and a detector records only the intensity of each far field. L-BFGS
needs about 30 evaluations and no tuning. Adam needs about 100, but can bound a modulus, to say that the object
transmits at most all light. Its rate for each pixel slows the dim edges, whose gradient is mostly noise.
"""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

import optim_gpu as og
from device import array_module, on_host
from hand_written import Clock, HandWrittenAdam

PHOTONS = 1000  #: for each pixel at the centre of a beam


def evaluate(field: Any, beams: Any, amplitudes: Any, fourier: Any) -> tuple[Any, Any]:
    """Return half the squared error of the far fields' amplitudes, and its gradient."""
    loss, grad, inverse = 0, 0, fourier.conj()
    for beam, measured in zip(beams, amplitudes, strict=True):
        far = fourier @ (beam * field) @ fourier
        misfit = abs(far) - measured
        loss += (misfit * misfit).sum() / 2
        grad += beam.conj() * (inverse @ (far * (misfit / (abs(far) + 1e-9))) @ inverse)
    return loss, grad


def recover(xp: Any, beams: Any, amplitudes: Any, fourier: Any, steps: int, make: Any) -> tuple[Any, float]:
    """Fit the far fields' amplitudes. Return the object, and the seconds that the optimizer took."""
    field, light, clock = xp.full(beams.shape[1:], 0.5, np.complex64), (abs(beams) ** 2).sum(0), Clock()
    if make is og.LBFGS:
        opt = make(field)
        for _ in range(steps):
            loss, grad = evaluate(field, beams, amplitudes, fourier)
            clock(partial(opt.step, loss=loss), grad)
        opt.finish()
    else:
        options = {"lr_mult": {"field": xp.sqrt(light / light.max())}, "bounds": (None, {"field": 1})}
        opt = make({"field": field}, og.schedules.cosine(0.2, steps), complex_mode="modulus", **options)
        for _ in range(steps):
            clock(opt.step, {"field": evaluate(field, beams, amplitudes, fourier)[1]})
    return field, clock.seconds


def run(xp: Any, picture: Path, size: int = 128, steps: int = 30, make: Any = og.LBFGS) -> tuple[float, float]:
    """Return the error relative to the object, and the optimizer's seconds."""
    rng, pitch, at = np.random.default_rng(0), 384 // size, np.arange(size)
    grey = [load_sample_image(name)[:384:pitch, 128:512:pitch].mean(2) / 255 for name in ("china.jpg", "flower.jpg")]
    truth = (0.3 + 0.7 * grey[0]) * np.exp(2j * grey[1])
    spot = np.exp(-((at / size - 0.5) ** 2) / 0.25)
    beams = np.outer(spot, spot) * np.exp(2j * np.pi * rng.random((6, size, size)))
    fourier = np.exp(-2j * np.pi * np.outer(at, at) / size) / np.sqrt(size)
    amplitudes = np.sqrt(rng.poisson(PHOTONS * abs(fourier @ (beams * truth) @ fourier) ** 2) / PHOTONS)

    given = xp.asarray(beams, np.complex64), xp.asarray(amplitudes, np.float32), xp.asarray(fourier, np.complex64)
    field, seconds = recover(xp, *given, steps, make)
    field = on_host(field) * np.exp(
        1j * np.angle(np.vdot(on_host(field), truth))
    )  # Intensities lack the overall phase.

    figure = Figure(figsize=(12, 3.3), layout="constrained")
    panels = {
        f"{name} {part.__name__}": part(z)
        for part in (np.abs, np.angle)
        for name, z in (("true", truth), ("found", field))
    }
    for axes, (title, image) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        axes.imshow(image, cmap="gray", vmin=0, vmax=2 if "angle" in title else 1)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(picture)
    return float(np.linalg.norm(field - truth) / np.linalg.norm(truth)), seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="use NumPy, and time a hand-written optimizer beside ours")
    parser.add_argument("--out", type=Path, default=Path("diffraction.png"), help="where the picture goes")
    arguments = parser.parse_args()
    adams: list[Any] = [HandWrittenAdam, og.Adam] if arguments.cpu else [og.Adam]
    for optimizer, steps in (dict.fromkeys(adams, 100) | {og.LBFGS: 30}).items():
        error, seconds = run(np if arguments.cpu else array_module(), arguments.out, steps=steps, make=optimizer)
        print(f"{optimizer.__name__:16} {steps:3} steps, relative error {error:.3f}, {seconds:.3f} s in the optimizer")
    print(f"Wrote {arguments.out}")
