import numpy as np
import pytest

import optim_gpu as og


def test_the_demo_learns_digits(xp, capsys):
    pytest.importorskip("sklearn")
    from digits import train

    assert train(xp, epochs=15) > 0.95
    assert capsys.readouterr().out.count("held-out accuracy") == 15


def test_bounds_improve_a_reconstruction(xp, tmp_path):
    pytest.importorskip("sklearn"), pytest.importorskip("matplotlib")
    from deblur import run

    errors = run(xp, picture := tmp_path / "deblur.png")
    assert errors["with bounds"] < 0.7 * min(errors["without bounds"], errors["blurred"])
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_embeddings_learn_and_resume_to_the_same_bits(xp, tmp_path):
    pytest.importorskip("safetensors")
    from embeddings import CONFIG, train

    table, losses = train(xp, CONFIG, tmp_path / "unbroken", stop=60)
    assert np.mean(losses[-5:]) < 0.95 * losses[0]
    train(xp, CONFIG, tmp_path / "broken", stop=25)
    resumed, later = train(xp, CONFIG, tmp_path / "broken", stop=60)
    assert (resumed == table).all()
    assert later == losses[25:]


def test_gaussians_fit_a_photograph_as_well_as_with_a_hand_written_optimizer(xp, tmp_path):
    pytest.importorskip("sklearn"), pytest.importorskip("matplotlib")
    from gaussians import run
    from hand_written import HandWrittenAdam

    psnr, _ = run(xp, picture := tmp_path / "gaussians.png", shrink=12, steps=120)
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert 22 < psnr == pytest.approx(run(np, picture, shrink=12, steps=120, make=HandWrittenAdam)[0], abs=0.5)


def test_a_complex_object_is_recovered_as_with_a_hand_written_optimizer(xp, tmp_path):
    pytest.importorskip("sklearn"), pytest.importorskip("matplotlib")
    from diffraction import run
    from hand_written import HandWrittenAdam

    error, _ = run(xp, picture := tmp_path / "diffraction.png", size=24, steps=150, make=og.Adam)
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert 0.1 > error == pytest.approx(run(np, picture, size=24, steps=150, make=HandWrittenAdam)[0], rel=0.01)
    assert run(xp, picture, size=24, steps=40)[0] < 1.1 * error  # by L-BFGS
