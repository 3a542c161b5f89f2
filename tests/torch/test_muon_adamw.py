"""The torch `MuonAdamW`, mostly beside a `Combined` whose parameters were divided by hand."""

import copy
import inspect
import pickle

import pytest

torch = pytest.importorskip("torch")
ours = pytest.importorskip("optim_gpu.torch")

from .support import through_a_file  # noqa: E402

nn, schedulers = torch.nn, torch.optim.lr_scheduler
HIDDEN = ["1.weight", "3.weight"]
OPTIONS = {"lr": 0.1, "weight_decay": 0.2, "ema_decay": 0.5}


def network():
    """No name tells what a layer is."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 4), nn.Linear(4, 7))


def by_hand(model, **shared):
    named = dict(model.named_parameters())
    hidden = [(name, named.pop(name)) for name in HIDDEN]
    muon = ours.Muon(hidden, adjust_lr_fn="match_rms_adamw", momentum=0.8, **OPTIONS)
    return ours.Combined(muon, ours.AdamW(named.items(), betas=(0.5, 0.9), **OPTIONS), **shared)


def routed(params, **more):
    return ours.MuonAdamW(params, **{"adamw": {"betas": (0.5, 0.9)}, "momentum": 0.8} | OPTIONS | more)


def loss_of(model):
    tokens = torch.arange(7, device=next(model.parameters()).device)
    return nn.functional.cross_entropy(model(tokens), tokens.roll(1))


def train(model, opt, steps=2, *scheduled):
    for _ in range(steps):
        opt.zero_grad()
        loss_of(model).backward()
        opt.step()
        for each in scheduled:
            each.step()


def muons(opt, model):
    own = {id(param) for group in opt.optimizers[0].param_groups for param in group["params"]}
    return [name for name, param in model.named_parameters() if id(param) in own]


def assert_same(found, expected):
    assert all(map(torch.equal, found.parameters(), expected.parameters()))


def mixed_groups(model):
    return [{"params": model[3:].parameters()}, {"params": model[:3].parameters()}]


def flagged_groups(model):
    named = list(model.named_parameters())
    return [
        {"params": [x for name, x in named if (name in HIDDEN) == flag], "use_muon": flag} for flag in (False, True)
    ]


@pytest.mark.parametrize(
    "make",
    [
        routed,
        lambda x, **more: routed(mixed_groups(x), module=x, **more),
        lambda x, **more: routed(flagged_groups(x), **more),
    ],
    ids=["module", "mixed", "flagged"],
)
def test_it_steps_as_the_two_rules_do(make, device):
    found, expected = network().to(device), network().to(device)
    (
        train(found, opt := make(found, skip_nonfinite=True)),
        train(expected, twin := by_hand(expected, skip_nonfinite=True)),
    )
    assert_same(found, expected)
    assert not torch.equal(found[1].weight.cpu(), network()[1].weight)
    assert float(opt.grad_norm) == pytest.approx(float(twin.grad_norm), rel=1e-6)


def _replace(opt, model):
    for layer, rows in ((model[1], [5, 4, 3, 2, 1, -1]), (model[0], [6, 5, 4, 3, 2, 1, -1])):
        old, layer.weight = layer.weight, nn.Parameter(layer.weight.detach().flip(0))
        opt.replace(old, layer.weight, rows)


def _averaged(opt, model):
    with opt.averaged():
        return [param.tolist() for param in model.parameters()]


def _attributes(opt, _):
    opt.lr, opt.betas, opt.momentum, opt.clip_norm = opt.lr * 2, (0.1, 0.2), 0.3, 0.01
    return opt.lr, opt.betas, opt.ns_steps, opt.clip_norm, opt.backend


def _skip(opt, model):
    opt.skip_nonfinite = True
    model[1].bias.grad[0] = torch.nan
    return opt.step(), bool(opt.skipped)


def _grad_scaler(opt, model):
    scaler = torch.amp.GradScaler("cpu")
    for factor in (1, torch.inf, 1):
        opt.zero_grad()
        scaler.scale(factor * loss_of(model)).backward()
        scaler.step(opt), scaler.update()
    return scaler.get_scale()


def _edit(opt, _):
    for group in opt.param_groups:
        group.update(weight_decay=0.5, betas=(0.3, 0.4), eps=0.01)


USES = {
    "replace": _replace,
    "reset": lambda opt, model: (opt.reset(model[1].weight), opt.reset(model[0].weight, [1])),
    "averaged": _averaged,
    "full_precision": lambda opt, model: opt.full_precision(model[1].weight, "momentum_buffer").tolist(),
    "attributes": _attributes,
    "skip": _skip,
    "grad_scaler": _grad_scaler,
    "edit": _edit,
    "clear": lambda opt, _: opt.state.clear(),
    "closure": lambda opt, model: float(opt.step(lambda: loss_of(model).detach())),
}


@pytest.mark.parametrize("use", USES)
def test_each_method_acts_as_a_combineds(use):
    results = []
    for make in (routed, by_hand):
        train(model := network(), opt := make(model, clip_norm=0.1))
        result = USES[use](opt, model)
        train(model, opt)
        results.append((result, [param.tolist() for param in model.parameters()]))
    assert results[0] == results[1]


def test_fused_unscaling_skips_both_rules():
    found, expected = network(), network()
    assert _grad_scaler(opt := routed(found, fused=True), found) == 2**15
    train(expected, by_hand(expected))
    assert opt._step_supports_amp_scaling
    assert_same(found, expected)


def test_a_module_tells_its_embeddings_and_output_layer_also_if_tied_wrapped_or_frozen():
    model = network()
    model[3].requires_grad_(False)
    train(model, opt := routed(model))
    assert (muons(opt, model), model[3].weight in opt.state) == (HIDDEN, False)
    model[3].requires_grad_(True)
    train(model, opt)
    assert "momentum_buffer" in opt.state[model[3].weight]

    model.get_output_embeddings = lambda: model[1]
    assert muons(routed(nn.Sequential(model)), model) == ["3.weight", "4.weight"]
    tied = nn.Sequential(nn.Linear(4, 7), nn.Embedding(7, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    tied[1].weight = tied[0].weight
    assert muons(routed(tied), tied) == ["2.weight"]


def test_names_tell_without_a_module():
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("lm_head", "wte", "mlp")})
    assert muons(routed(model.named_parameters()), model) == ["mlp.weight"]


@pytest.mark.parametrize("flag", [False, True])
def test_one_kind_alone(flag):
    found, expected = network(), network()
    train(found, routed([flagged_groups(found)[flag]], clip_norm=0.1))
    alone = by_hand(expected).optimizers[not flag]
    alone = type(alone)(alone.param_groups[0]["params"], **alone.defaults, clip_norm=0.1)
    train(expected, alone)
    assert_same(found, expected)


@pytest.mark.parametrize("top_level", [{}, {"adamw": None, "betas": (0.5, 0.9)}])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda opt, rates: schedulers.OneCycleLR(opt, rates, total_steps=10),
        lambda opt, rates: schedulers.CyclicLR(opt, 0.01, rates, step_size_up=2),
    ],
)
def test_a_scheduler_has_one_rate_for_each_given_group_and_cycles_both_momenta(schedule, top_level):
    found, expected = network(), network()
    opt = routed(mixed_groups(found), module=found, **top_level)
    train(found, opt, 4, schedule(opt, [0.1, 0.2]))
    matrices = [{"params": [expected[at].weight]} for at in (3, 1)]
    rest = [
        [x for x in group["params"] if all(x is not own["params"][0] for own in matrices)]
        for group in mixed_groups(expected)
    ]
    muon = ours.Muon(matrices, adjust_lr_fn="match_rms_adamw", **OPTIONS)
    adamw = ours.AdamW([{"params": each} for each in rest], betas=(0.5, 0.9), **OPTIONS)
    train(expected, ours.Combined(muon, adamw), 4, schedule(muon, [0.1, 0.2]), schedule(adamw, [0.1, 0.2]))
    assert_same(found, expected)


def grown(model, **options):
    first, second = mixed_groups(model)
    opt = routed([first], module=model, clip_norm=0.1, **options)
    opt.add_param_group(second | {"lr": 0.05, "adamw": {"eps": 0.01}})
    assert [len(group["params"]) for group in opt.param_groups] == [4, 5]
    return opt


@pytest.mark.parametrize("way", ["file", "pickle", "deepcopy", "dcp", "flat dcp"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_copy_goes_on_alike_after_a_group_was_added(way, tmp_path):
    model = network()
    train(model, opt := grown(model))
    opt.param_groups[0]["lr"] = 0.3
    if way in ("pickle", "deepcopy"):
        copied, twin = pickle.loads(pickle.dumps((model, opt))) if way == "pickle" else copy.deepcopy((model, opt))
    elif way == "file":
        twin = grown(copied := copy.deepcopy(model), momentum=0.1, adamw={"betas": (0.1, 0.1)})
        twin.load_state_dict(through_a_file(opt.state_dict()))
    else:
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint import state_dict as api

        options = api.StateDictOptions(flatten_optimizer_state_dict=way == "flat dcp")
        dcp.save(api.get_optimizer_state_dict(model, opt, options=options), checkpoint_id=tmp_path)
        twin = grown(copied := copy.deepcopy(model))
        dcp.load(saved := api.get_optimizer_state_dict(copied, twin, options=options), checkpoint_id=tmp_path)
        api.set_optimizer_state_dict(copied, twin, saved, options=options)
    train(model, opt), train(copied, twin)
    assert type(twin) is ours.MuonAdamW
    assert_same(copied, model)


def test_the_state_dict_numbers_the_parameters_in_the_callers_order():
    train(model := network(), opt := routed(model))
    saved = opt.state_dict()
    assert [group["params"] for group in saved["param_groups"]] == [[*range(9)]] == [[*saved["state"]]]
    assert [at for at, entry in saved["state"].items() if "momentum_buffer" in entry] == [1, 5]


def test_a_checkpoint_of_other_rules_is_refused_and_changes_nothing():
    train(model := network(), other := ours.AdamW(model.parameters(), lr=0.5))
    opt = routed(model)
    with pytest.raises(ValueError, match="expected that of Muon"):
        opt.load_state_dict(other.state_dict())
    saved = opt.state_dict()
    saved["param_groups"][0] |= {"use_muon": False, "lr": 0.5}
    with pytest.raises(ValueError, match="the same rule"):
        opt.load_state_dict(saved)
    assert (opt.lr, len(opt.state), muons(opt, model)) == (0.1, 0, HIDDEN)


def test_dicts_by_name_position_or_tensor_reach_both_rules_and_checkpoints():
    expected = network()
    twin = by_hand(expected)
    twin.optimizers[0].lr_mult, twin.optimizers[1].lr_mult = {"1.weight": 2}, {"3.bias": 3}
    train(expected, twin)
    for make in (
        lambda x: routed(x, lr_mult={"1.weight": 2, "3.bias": 3}),
        lambda x: routed(x.parameters(), module=x, lr_mult={1: 2, 6: 3}),
        lambda x: routed(x, lr_mult={x[1].weight: 2, x[3].bias: 3}),
    ):
        train(model := network(), opt := make(model), 1)
        (resumed := routed(model)).load_state_dict(through_a_file(opt.state_dict()))
        train(model, resumed, 1)
        assert_same(model, expected)


def test_a_groups_own_options_come_before_adamw_and_those_before_the_constructors():
    groups = [{"params": [torch.ones(2)], **own} for own in ({}, {"weight_decay": 0, "betas": (0.1, 0.2)})]
    groups.append({"params": [torch.ones(2)], "adamw": {"betas": (0.3, 0.4)}})
    opt = ours.MuonAdamW(groups, betas=(0.7, 0.7), adamw={"weight_decay": 0.5, "betas": (0.5, 0.6)})
    found = [(group["weight_decay"], group["betas"]) for group in opt.optimizers[1].param_groups]
    assert found == [(0.5, (0.5, 0.6)), (0, (0.1, 0.2)), (0.1, (0.3, 0.4))]


def test_tensors_that_are_swapped_in_the_groups_keep_their_rules():
    """As accelerate does for FSDP2."""
    opt, model = routed(network()), network()
    opt.param_groups[0]["params"] = list(model.parameters())
    train(model, opt)
    assert muons(opt, model) == HIDDEN


def test_a_parameter_with_state_does_not_change_its_rule():
    train(model := network(), opt := routed(model))
    opt.param_groups[0]["use_muon"] = False
    with pytest.raises(ValueError, match=r"use_muon: expected parameter '1\.weight' to stay"):
        opt.step()


def test_a_refused_group_is_not_added():
    opt = routed(flagged_groups(model := network()))
    for match, options in [("use_muon", {}), ("betas", {"use_muon": False, "betas": (2, 2)})]:
        with pytest.raises(ValueError, match=match):
            opt.add_param_group({"params": [torch.ones(2, 2)], **options})
    train(model, opt)
    assert len(opt.param_groups) == len(opt.optimizers[1].param_groups) == 2


@pytest.mark.parametrize(
    ("match", "options"),
    [
        ("parameter 0: expected a name, or 'use_muon'", {"module": None}),
        ("parameter 0: expected a name, or 'use_muon'", {"module": network()}),
        ("module: expected a torch.nn.Module", {"module": "gpt2"}),
        ("MuonAdamW has no option 'momentun'; did you mean", {"momentun": 0.5}),
        ("adamw: expected no 'lr'.*lr_mult", {"adamw": {"lr": 0.5}}),
        ("clip_norm: expected it as an option of MuonAdamW", {"adamw": {"clip_norm": 1}}),
        ("found 99", {"lr_mult": {99: 2}}),
        ("lr", {"lr": -1}),
    ],
)
def test_refusals(match, options):
    model = network()
    with pytest.raises((TypeError, ValueError), match=match):
        ours.MuonAdamW(model.parameters(), **{"module": model} | options)


def test_a_factor_in_adamw_gives_it_another_rate():
    found, expected = network(), network()
    train(found, routed(found, adamw={"betas": (0.5, 0.9), "lr_mult": 0.5}))
    (twin := by_hand(expected)).optimizers[1].lr = 0.05
    train(expected, twin)
    assert_same(found, expected)


def test_the_signature_has_both_rules_options_and_true_defaults():
    shown = inspect.signature(ours.MuonAdamW).parameters
    assert [*shown][:4] == ["params", "lr", "weight_decay", "adamw"]
    assert shown.keys() > {*inspect.signature(ours.Muon).parameters, *inspect.signature(ours.AdamW).parameters}
    found, expected = network(), network()
    train(found, ours.MuonAdamW(found, **{name: each.default for name, each in shown.items() if name != "params"}))
    train(expected, ours.MuonAdamW(expected))
    assert_same(found, expected)


def test_an_edit_of_a_members_groups_is_not_lost_silently():
    train(model := network(), opt := routed(model))
    for edit in (lambda x: setattr(x, "lr", 0.5), lambda x: x.add_param_group({"params": [("b", torch.ones(2))]})):
        edit(opt.optimizers[1])
        with pytest.raises(ValueError, match="edit MuonAdamW's own"):
            opt.step()
        train(model, opt)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_partial_load_that_passes_over_moments_of_another_format_is_refused(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as api

    train(model := network(), opt := routed(model))
    dcp.save(api.get_optimizer_state_dict(model, opt), checkpoint_id=tmp_path, no_dist=True)
    saved = api.get_optimizer_state_dict(copied := network(), twin := routed(copied, state_dtype="int8"))
    dcp.load(saved, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True), no_dist=True)
    with pytest.raises(ValueError, match="another format"):
        api.set_optimizer_state_dict(copied, twin, saved)


def test_a_groups_flatten_and_split_go_to_muon():
    def tensors():
        torch.manual_seed(0)
        made = {"experts": torch.randn(2, 4, 3), "conv": torch.randn(4, 2, 3, 3), "token": torch.randn(1, 1, 4)}
        for each in made.values():
            each.grad = torch.randn_like(each)
        return [*made.items()]

    found, expected, options = tensors(), tensors(), OPTIONS | {"cautious_weight_decay": True}
    groups = [{"params": found[::2], "flatten": False, "split": 2}, {"params": found[1:2]}]
    ours.MuonAdamW(groups, **options).step()
    groups = [{"params": expected[:1], "flatten": False, "split": 2}, {"params": expected[1:2]}]
    ours.Muon(groups, adjust_lr_fn="match_rms_adamw", **options).step()
    ours.AdamW(expected[2:], **options).step()
    assert all(torch.equal(x, y) for (_, x), (_, y) in zip(found, expected, strict=True))


def test_a_cuda_graph_replays_both_rules_with_their_shared_norm(cuda):
    found, expected = network().to(cuda), network().to(cuda)
    rate = torch.tensor(0.1, device=cuda)
    opt, twin = (routed(model, lr=rate, clip_norm=0.1) for model in (found, expected))
    train(found, opt, 1), train(expected, twin, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        opt.step()
    for _ in range(2):
        rate.mul_(0.5)
        graph.replay(), twin.step()
    assert_same(found, expected)


def test_stacked_experts_are_not_left_to_adamw_unasked():
    model = torch.nn.Module()
    model.experts, model.conv = torch.nn.ParameterList([torch.ones(2, 4, 4)]), torch.nn.Conv1d(4, 4, 3)
    with pytest.raises(ValueError, match=r"parameter 'experts\.0': expected flatten=False"):
        ours.MuonAdamW(model)
    groups = [{"params": model.experts.parameters(), "flatten": False}, {"params": model.conv.parameters()}]
    muon, _ = ours.MuonAdamW(groups, module=model).optimizers
    assert [[*map(id, group["params"])] for group in muon.param_groups] == [[id(model.experts[0])], []]


def test_a_network_called_an_embedder_has_hidden_matrices():
    names = ["embedder.layers.0.q_proj.weight", "embeddings.0.weight", "embedder.layers.0.pos_embed.weight"]
    muon, _ = ours.MuonAdamW([(name, torch.ones(2, 2)) for name in names]).optimizers
    assert muon.param_groups[0]["param_names"] == names[:1]


def test_an_edit_of_adamws_own_group_replaces_what_it_had_from_adamw():
    (w := torch.ones(2)).grad = torch.zeros(2)
    opt = ours.MuonAdamW([{"params": [w], "use_muon": False}], lr=1, adamw={"weight_decay": 0.25})
    assert opt.param_groups[0]["weight_decay"] == 0.25
    opt.param_groups[0]["weight_decay"] = 0.5
    opt.step()
    assert w.tolist() == [0.5, 0.5]
