"""Fits a photograph with 2-D Gaussians, on the GPU if there is one, and saves a picture.

Each step sees one tile, and a mask leaves the other Gaussians alone. Bounds keep sizes and colours in range. Now and
then the faintest are pruned and the worst are split, and `replace` carries their moments over.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

import optim_gpu as og
from device import array_module, on_host
from hand_written import Clock, HandWrittenAdam

TILE, ROUNDS = 32, 12


def render(xp: Any, splats: dict[str, Any], ys: Any, xs: Any) -> tuple[Any, list[Any], list[Any]]:
    """The image by channel, and along each axis every Gaussian's offsets, in units of its size, and its weights."""
    offsets = [
        (at - splats["centre"][:, axis, None]) / splats["size"][:, axis, None] for axis, at in enumerate((ys, xs))
    ]
    down, across = weights = [xp.exp(-0.5 * each**2) for each in offsets]
    return xp.stack([(down * splats["colour"][:, c, None]).T @ across for c in range(3)]), offsets, weights


def gradients(xp: Any, splats: dict[str, Any], target: Any, ys: Any, xs: Any) -> dict[str, Any]:
    """Of half the squared error on a tile."""
    image, offsets, (down, across) = render(xp, splats, ys, xs)
    error = image - target
    by_row = xp.stack([across @ each.T for each in error]) * down
    by_column = xp.stack([down @ each for each in error]) * across
    pulls = [(each * splats["colour"].T[:, :, None]).sum(0) for each in (by_row, by_column)]
    centre, size = (xp.stack([(p * u**n).sum(1) for p, u in zip(pulls, offsets, strict=True)], 1) for n in (1, 2))
    return {"centre": centre / splats["size"], "size": size / splats["size"], "colour": by_row.sum(2).T.copy()}


def fit(xp: Any, photo: Any, steps: int, make: Any = og.Adam) -> tuple[dict[str, Any], float]:
    """Return the Gaussians, and the seconds that the optimizer took."""
    rng, extent, clock = np.random.default_rng(0), np.array(photo.shape[1:]), Clock()
    grid = np.mgrid[2 : extent[0] : 6, 2 : extent[1] : 6].reshape(2, -1).T
    start = {"centre": grid, "size": np.full(grid.shape, 3), "colour": np.full((len(grid), 3), 0.3)}
    splats = {key: xp.asarray(values, np.float32, order="C") for key, values in start.items()}
    lows, highs = (
        {"centre": 0, "size": 0.4, "colour": 0},
        {"centre": xp.asarray(extent, np.float32), "size": 12, "colour": 1},
    )
    factors = {"centre": 10, "size": 10, "colour": 1}
    opt = make(splats, og.schedules.cosine(0.01, steps, 0.001), lr_mult=factors, bounds=(lows, highs))
    for round in range(ROUNDS):
        pull = xp.zeros(len(splats["size"]), np.float32)
        for _ in range(steps // ROUNDS):
            top, left = np.clip(rng.integers(-TILE // 2, extent - TILE // 2), 0, extent - TILE)
            ys, xs = (xp.arange(first, first + TILE, dtype=np.float32) for first in (top, left))
            middle = xp.asarray([top, left], np.float32) + TILE / 2
            visible = (abs(splats["centre"] - middle) < TILE / 2 + 3 * splats["size"]).all(1)
            grads = gradients(xp, splats, photo[:, top : top + TILE, left : left + TILE], ys, xs)
            pull += abs(grads["centre"]).sum(1)
            clock(opt.step, {key: og.Masked(grad, visible) for key, grad in grads.items()})
        if round < 2 * ROUNDS // 3:
            splats, rows = pruned_and_split(xp, splats, pull)
            for key, new in splats.items():
                clock(opt.replace, key, new, rows)
    return splats, clock.seconds


def pruned_and_split(xp: Any, splats: dict[str, Any], pull: Any) -> tuple[dict[str, Any], Any]:
    """The new Gaussians, and the row that each takes its moments from. A split one's second half starts afresh."""
    kept = (splats["colour"].max(1) > 0.01).nonzero()[0]
    kept = kept[xp.argsort(-pull[kept])]
    split = len(kept) // 4
    new = {key: xp.concatenate([values[kept], values[kept[:split]]]) for key, values in splats.items()}
    longer = new["size"][:split] == new["size"][:split].max(1, keepdims=True)
    for half, side in ((slice(split), 0.6), (slice(len(kept), None), -0.6)):
        new["centre"][half] += side * longer * new["size"][half]
        new["size"][half] *= 1 - 0.25 * longer
        new["colour"][half] *= 0.67
    return new, xp.concatenate([kept, xp.full(split, -1)])


def photograph(shrink: int) -> Any:
    """By channel, from 0 to 1, as the means of squares of `shrink` pixels."""
    pixels = load_sample_image("china.jpg")[: 427 // shrink * shrink, : 640 // shrink * shrink] / 255
    return pixels.reshape(427 // shrink, shrink, -1, shrink, 3).mean((1, 3)).transpose(2, 0, 1).astype(np.float32)


def run(xp: Any, picture: Path, shrink: int = 4, steps: int = 3000, make: Any = og.Adam) -> tuple[float, float]:
    """Return the fit's PSNR in dB, and the optimizer's seconds."""
    photo = photograph(shrink)
    splats, seconds = fit(xp, xp.asarray(photo), steps, make)
    image = on_host(render(xp, splats, *(xp.arange(n, dtype=np.float32) for n in photo.shape[1:]))[0]).clip(0, 1)
    psnr = float(-10 * np.log10(np.mean((image - photo) ** 2)))
    figure = Figure(figsize=(10, 3.7), layout="constrained")
    titles = "photograph", f"{len(splats['size'])} Gaussians, {psnr:.1f} dB"
    for axes, title, shown in zip(figure.subplots(1, 2), titles, (photo, image), strict=True):
        axes.imshow(shown.transpose(1, 2, 0))
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(picture)
    return psnr, seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="use NumPy, and time a hand-written optimizer beside ours")
    parser.add_argument("--out", type=Path, default=Path("gaussians.png"), help="where the picture goes")
    arguments = parser.parse_args()
    for optimizer in (HandWrittenAdam, og.Adam) if arguments.cpu else (og.Adam,):
        quality, seconds = run(np if arguments.cpu else array_module(), arguments.out, make=optimizer)
        print(f"{optimizer.__name__:16} {quality:.1f} dB, {seconds:.2f} s in the optimizer")
    print(f"Wrote {arguments.out}")
