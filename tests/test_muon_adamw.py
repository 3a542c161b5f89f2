"""`og.MuonAdamW`, mostly beside a `Combined` whose parameters were divided by hand."""

import copy
import inspect
import json
import pickle

import numpy as np
import pytest

import optim_gpu as og
from optim_gpu.routing import role_of

from .support import host, normal
from .surface import CHECKS

SHAPES = {"embed": (7, 4), "up": (6, 4), "bias": (6,), "down": (4, 6), "head": (3, 4)}
HIDDEN = ["up", "down"]
OPTIONS = {"lr": 0.1, "weight_decay": 0.2, "ema_decay": 0.5}


def arrays(seed=0, xp=np, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {name: xp.asarray(normal(rng, shape)) for name, shape in shapes.items()}


def by_hand(params):
    muon = og.Muon({name: params[name] for name in HIDDEN}, adjust_lr_fn="match_rms_adamw", momentum=0.8, **OPTIONS)
    adamw = og.AdamW({name: x for name, x in params.items() if name not in HIDDEN}, betas=(0.5, 0.9), **OPTIONS)
    return og.Combined(muon, adamw, clip_norm=1.0, skip_nonfinite=True)


def routed(params, **more):
    shared = {"clip_norm": 1.0, "skip_nonfinite": True}
    return og.MuonAdamW(params, adamw={"betas": (0.5, 0.9)}, momentum=0.8, **shared | OPTIONS | more)


def muons(opt):
    return list(opt.optimizers[0].state)


def assert_same(found, expected):
    assert all(np.array_equal(host(found[name]), host(expected[name])) for name in expected)


@pytest.mark.parametrize("form", ["dict", "list", "bound"])
def test_it_steps_as_the_two_rules_do_with_gradients_in_the_callers_order(xp, form):
    found, expected, grads = arrays(0, xp), arrays(0, xp), arrays(1, xp)
    opt, twin = routed(found, grads=[*grads.values()] if form == "bound" else None), by_hand(expected)
    for _ in range(2):
        opt.step({"dict": grads, "list": [*grads.values()], "bound": None}[form]), twin.step(grads)
    assert_same(found, expected)
    assert not np.array_equal(host(found["up"]), arrays()["up"])
    assert (list(opt.state), float(opt.grad_norm)) == (list(SHAPES), float(twin.grad_norm))


def _replace(opt, params, _):
    params["up"] = params["up"][::-1].copy()
    opt.replace("up", params["up"], [5, 4, 3, 2, 1, -1])


def _averaged(opt, params, _):
    opt.step(arrays(3))
    with opt.averaged():
        return params["up"].tolist(), params["bias"].tolist()


def _state_dict(opt, *_):
    saved = opt.state_dict()
    opt.step(arrays(3)), opt.load_state_dict(saved)


def _save(opt, _, path):
    pytest.importorskip("safetensors")
    opt.save(path), opt.step(arrays(3)), opt.load(path)


def _attributes(opt, *_):
    opt.lr, opt.betas, opt.momentum, opt.clip_norm = opt.lr * 2, (0.1, 0.2), 0.3, 0.5
    return opt.backend, bool(opt.skipped), opt.ns_steps


def _zero_grad(opt, *_):
    opt.zero_grad(grads := arrays(3))
    return [grad.any() for grad in grads.values()]


USES = {
    "step": lambda opt, *_: (opt.step(arrays(3) | {"bias": np.full(6, np.nan, "float32")}), bool(opt.skipped)),
    "zero_grad": _zero_grad,
    "replace": _replace,
    "reset": lambda opt, *_: (opt.reset("up"), opt.reset("embed", [1])),
    "averaged": _averaged,
    "full_precision": lambda opt, *_: opt.full_precision("down", "momentum_buffer").tolist(),
    "release_graphs": lambda opt, *_: opt.release_graphs(),
    "state_dict": _state_dict,
    "save": _save,
    "attributes": _attributes,
}


@pytest.mark.parametrize("method", USES)
def test_each_method_acts_as_a_combineds(method, tmp_path):
    assert {check.__name__ for check in CHECKS} - USES.keys() == {"add_param_group", "config", "load"}
    results = []
    for make in (routed, by_hand):
        opt = make(params := arrays())
        opt.step(arrays(1))
        result = USES[method](opt, params, tmp_path / "file")
        opt.step(arrays(2))
        results.append((result, {name: x.tolist() for name, x in params.items()}))
    assert results[0] == results[1]


OUTER_NAMES = """transformer.wte.weight wpe model.embed_tokens.weight tok_emb.weight pos_embed Embed_0/embedding unembed
lm_head.weight gpt2.lm_head.weight output.weight head.fc.weight classifier.6.weight fc.weight module.fc.weight
value_embeds.0.weight layers.0.attn.relative_position_bias_table"""
HIDDEN_NAMES = """h.0.mlp.c_fc.weight encoder.layer.3.output.dense.weight layers_0/output/kernel blocks.1.mlp.fc.weight
fc1.weight attn.out_proj.weight multihead_attn.in_proj_weight member.weight ensemble.w"""


def test_the_usual_names_of_embeddings_and_output_layers_and_those_that_only_resemble_them():
    assert [
        name for name in f"{OUTER_NAMES} {HIDDEN_NAMES}".split() if role_of(name) != "outer"
    ] == HIDDEN_NAMES.split()


def test_only_real_matrices_go_to_muon():
    shapes = {"matrix": (2, 3), "scalar": (), "row": (1, 3), "token": (1, 1, 4), "gain": (4, 1, 1), "either": (2, 3, 4)}
    assert muons(og.MuonAdamW(arrays(shapes=shapes) | {"complex": np.ones((2, 2), complex)})) == ["matrix"]


@pytest.mark.parametrize(
    ("flatten", "expected"),
    [(None, ["conv", "pointwise"]), (True, ["either", "conv", "pointwise"]), (False, ["either", "conv"])],
)
def test_flatten_decides_about_more_axes(flatten, expected):
    shapes = {
        "either": (2, 3, 4),
        "conv": (4, 2, 3, 3),
        "pointwise": (4, 2, 1, 1),
        "token": (1, 1, 4),
        "gain": (4, 1, 1),
    }
    for opt in (
        og.MuonAdamW(arrays(shapes=shapes), flatten=flatten),
        og.MuonAdamW([{"params": arrays(shapes=shapes), "flatten": flatten}]),
    ):
        opt.step(arrays(1, shapes=shapes))
        assert muons(opt) == expected


def test_muons_variants_reach_it_alone_and_cautious_decay_both():
    own = {"split": 2, "ns_coefficients": "polar_express"}
    found, expected, cautious = arrays(), arrays(), {"cautious_weight_decay": True}
    opt = og.from_config(json.loads(json.dumps(routed(arrays(), **own, **cautious).config())), found)
    twin = by_hand(expected)
    for name, value in cautious.items():
        setattr(twin, name, value)
    twin.optimizers[0].param_groups[0].update(own)
    opt.step(arrays(1)), twin.step(arrays(1))
    assert_same(found, expected)


def test_groups_keep_their_order_their_options_and_their_positions():
    embedding, matrix, bias = np.ones((3, 2)), np.ones((2, 2)), np.ones(2)
    groups = [{"params": [embedding], "use_muon": False, "lr": 0.5, "eps": 1.0}, {"params": [matrix], "use_muon": True}]
    opt = og.MuonAdamW(groups, weight_decay=0)
    opt.add_param_group({"params": [bias], "lr": 0.25})
    assert ([group["lr"] for group in opt.param_groups], opt.lr) == ([0.5, 1e-3, 0.25], 0.5)
    opt.step([np.ones((3, 2)), None, np.ones(2)])
    assert (embedding[0, 0], matrix[0, 0], bias[0]) == pytest.approx((0.75, 1, 0.75))
    assert [("exp_avg" in state, state["step"]) for state in opt.state.values()] == [(True, 1), (False, 0), (True, 1)]
    twin = og.from_config(opt.config(), [embedding.copy(), matrix.copy(), bias.copy()])
    assert twin.config() == opt.config()


@pytest.mark.parametrize("first", [[], ["up"], ["bias"], ["embed", "up"]])
@pytest.mark.parametrize("bound", [False, True])
def test_it_may_start_with_one_kind_or_none_and_grow(xp, first, bound):
    found, expected, grads = arrays(0, xp), arrays(0, xp), arrays(1, xp)
    opt = routed({name: found[name] for name in first}, grads=[grads[name] for name in first] if bound else None)
    rest = {name: x for name, x in found.items() if name not in first}
    opt.add_param_group({"params": rest}, grads=[grads[name] for name in rest] if bound else None)
    opt.step(None if bound else [grads[name] for name in (*first, *rest)])
    by_hand(expected).step(grads)
    assert_same(found, expected)


@pytest.mark.parametrize("name", ["up", "bias"])
def test_one_kind_alone_steps_and_clips(xp, name):
    found, expected, grads = arrays(0, xp), arrays(0, xp), {name: arrays(1, xp)[name]}
    routed({name: found[name]}).step(grads), by_hand(expected).step(grads)
    assert_same(found, expected)


def test_a_refused_group_adds_nothing_to_either_rule():
    opt, matrix = routed(params := arrays()), np.ones((2, 2))
    before = opt.config()
    for match, group in [
        ("betas", {"params": {"w": matrix, "b": np.ones(2)}, "betas": (2, 2)}),
        ("each name once", {"params": {"w": matrix, "up": np.ones(2)}}),
        ("overlap", {"params": {"w": matrix, "b": params["up"][0]}}),
        ("use_muon", {"params": [matrix]}),
    ]:
        with pytest.raises(ValueError, match=match):
            opt.add_param_group(group)
        assert opt.config() == before


@pytest.mark.parametrize("way", ["pickle", "deepcopy", "config"])
def test_a_copy_goes_on_alike_after_a_group_was_added(way):
    params, extra = arrays(), {"w": (2, 3), "b": (2,)}
    opt = routed(params, lr=og.schedules.exponential(0.1, 0.5, 1), lr_mult={"up": 2, "bias": 3}, clip_norm=0.5)
    params |= (added := arrays(shapes=extra))
    opt.add_param_group({"params": added, "weight_decay": 0, "betas": (0.1, 0.2), "nesterov": False})
    grads = [*arrays(1, shapes=SHAPES | extra).values()]
    opt.step(grads)
    if way == "config":
        twin = og.from_config(json.loads(json.dumps(opt.config())), copied := copy.deepcopy(params))
        assert twin.config() == opt.config()
        twin.load_state_dict(opt.state_dict())
    else:
        copied, twin = pickle.loads(pickle.dumps((params, opt))) if way == "pickle" else copy.deepcopy((params, opt))
    opt.step(grads), twin.step(grads)
    assert type(twin) is og.MuonAdamW
    assert_same(copied, params)


def test_a_configuration_as_people_type_it():
    typed = {"Type": "muon_adamw", "Learning Rate": "1e-1", "weight-decay": "0.2", "momentum": "0.8", "ema_decay": ".5"}
    typed |= {"AdamW": {"beta1": "0.5", "Beta2": 0.9}, "clip_norm": "1", "skip_nonfinite": "yes"}
    assert og.from_config(typed, arrays()).config() == routed(arrays()).config()
    typed["param_groups"] = [{"params": ["head"], "Use Muon": "true"}, {"params": "up", "use_muon": "no", "beta1": 0}]
    opt = og.from_config(typed, arrays())
    assert (muons(opt), opt.param_groups[-1]["betas"]) == (["down", "head"], (0, 0.9))
    made = og.create("MUONADAMW", arrays(), "lr=0.5 | betas=0.8,0.9", ns_steps=3)
    assert (made.lr, made.betas, made.ns_steps, made.adjust_lr_fn) == (0.5, (0.8, 0.9), 3, "match_rms_adamw")


def test_options_reach_the_rules_that_have_them():
    opt = og.MuonAdamW(arrays(), eps=0.5, adamw={"lr": 3.0}, clip_norm=2.0, clip_scope="array")
    assert [(x.lr, x.eps, x.weight_decay, x.clip_norm) for x in opt.optimizers] == [
        (1e-3, 0.5, 0.1, 2),
        (3, 0.5, 0.1, 2),
    ]
    opt.lr_mult = {"up": 2, "bias": 3}
    assert [group["lr_mult"] for group in opt.param_groups] == [{"up": 2}, {"bias": 3}]


@pytest.mark.parametrize(
    ("match", "params", "options"),
    [
        ("parameter 1: expected a name, or 'use_muon'", [np.ones(2), np.ones((2, 2))], {}),
        ("use_muon", [{"params": [np.ones((2, 2))], "use_muon": "false"}], {}),
        (r"found shape \(2,\)", [{"params": [np.ones(2)], "use_muon": True}], {}),
        ("momentum", [{"params": [np.ones(2)], "use_muon": False, "momentum": 0.5}], {}),
        ("MuonAdamW has no option 'momentun'; did you mean", arrays(), {"momentun": 0.5}),
        ("adamw has no option 'momentum'", arrays(), {"adamw": {"momentum": 0.5}}),
        ("clip_norm: expected it as an option of MuonAdamW", arrays(), {"adamw": {"clip_norm": 1}}),
        ("adamw: expected AdamW's options in a dict", arrays(), {"adamw": True}),
        ("did you mean 'bias'", arrays(), {"lr_mult": {"bais": 2}}),
        ("lr_mult: expected names", [np.ones(2)], {"lr_mult": {0: 2}}),
        ("overlap", dict.fromkeys(("embed", "up"), np.ones((2, 2))), {}),
    ],
)
def test_refusals(match, params, options):
    with pytest.raises((TypeError, ValueError), match=match):
        og.MuonAdamW(params, **options)


def test_the_signature_has_both_rules_options_and_true_defaults():
    shown = inspect.signature(og.MuonAdamW).parameters
    assert [*shown][:4] == ["params", "lr", "weight_decay", "adamw"]
    assert shown.keys() == {"adamw", *inspect.signature(og.Muon).parameters, *inspect.signature(og.AdamW).parameters}
    defaults = {name: each.default for name, each in shown.items() if name != "params"}
    assert og.MuonAdamW(arrays(), **defaults).config() == og.MuonAdamW(arrays()).config()


def test_a_group_that_was_added_to_one_of_its_optimizers_keeps_its_place():
    params = [np.ones(2), np.ones((2, 2)), np.ones(3)]
    opt = og.MuonAdamW(params[:1])
    opt.optimizers[0].add_param_group({"params": params[1:2]})
    opt.add_param_group({"params": params[2:]})
    opt.step([np.ones_like(each) for each in params])
    assert [group["params"] for group in opt.config()["param_groups"]] == [[0], [1], [2]]


def test_a_configurations_groups_do_not_drop_the_callers_use_muon():
    params = [{"params": arrays(), "use_muon": False}]
    assert muons(og.from_config(og.MuonAdamW(params).config(), params)) == []
    with pytest.raises(ValueError, match="use_muon: expected it in each of the configuration's groups"):
        og.from_config({"type": "MuonAdamW", "param_groups": [{"params": ["bias"], "lr": 1}]}, params)
