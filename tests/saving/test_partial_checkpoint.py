"""Loading a part of a checkpoint."""

import numpy as np
import pytest

import optim_gpu as og

from ..support import everything, host, ones


@pytest.fixture
def saved(xp):
    groups = [
        {"params": {"gone": ones(xp), "kept": ones(xp), "grown": ones(xp)}},
        {"params": {"wider": ones(xp)}, "lr": 0.25},
    ]
    opt = og.NAdam(groups, 0.5, ema_decay=0.5, lr_mult={"gone": 2, "kept": 3, "grown": 4}, bounds=({"gone": 0}, None))
    for _ in range(2):
        opt.step([ones(xp)] * 4)
    return opt


@pytest.mark.filterwarnings("ignore:.*the saved options replace")
@pytest.mark.parametrize("options", [True, False])
@pytest.mark.parametrize("from_a_file", [True, False])
def test_what_matches_is_loaded_and_the_rest_is_reset(xp, saved, options, from_a_file, tmp_path):
    pytest.importorskip("safetensors")
    params = {"new": ones(xp), "kept": ones(xp), "grown": ones(xp, 4), "wider": ones(xp, 3, "float64")}
    groups = [{"params": {key: params[key] for key in keys}} for keys in (["new"], ["grown", "kept"], ["wider"])]
    opt = og.NAdam(groups, 0.125, ema_decay=0.5, lr_mult={"grown": 5})
    opt.step([xp.ones_like(x) for group in groups for x in group["params"].values()])
    before = everything(opt)
    with pytest.raises(ValueError, match="expected the same parameters"):
        opt.load_state_dict(saved.state_dict())
    assert everything(opt) == before
    saved.save(path := tmp_path / "saved")
    load, source = (opt.load, path) if from_a_file else (opt.load_state_dict, saved.state_dict())
    assert load(source, options=options, strict=False) == ["new", "grown"]
    assert [opt.state[key]["step"] for key in params] == [0, 2, 0, 2]
    assert not host(opt.state["grown"]["exp_avg"]).any()
    for key in ("kept", "wider"):
        np.testing.assert_equal(opt.state_dict()["state"][key], saved.state_dict()["state"][key])
    assert opt.state["wider"]["exp_avg"].dtype == "float64"
    assert [group["lr"] for group in opt.param_groups] == ([0.125, 0.5, 0.25] if options else [0.125] * 3)
    assert opt.param_groups[1]["lr_mult"] == {"grown": 5} | ({"kept": 3} if options else {})
    opt.step({key: xp.ones_like(x) for key, x in params.items()})


def test_another_rules_checkpoint_is_still_refused(xp, saved):
    with pytest.raises(ValueError, match="expected a checkpoint of Adam"):
        og.Adam({"kept": ones(xp)}).load_state_dict(saved.state_dict(), strict=False)
