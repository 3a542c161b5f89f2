"""`step_in_backward` beside an ordinary step."""

import copy
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import optim_gpu.torch as ours
from optim_gpu.rules import OptimizerType

from .support import flat

SMALL = 200  #: bytes, which makes several buckets


class Net(torch.nn.Module):
    """It has tied weights, a frozen and an unused parameter, and a layer that only odd steps use."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.sometimes = torch.nn.Embedding(9, 8), torch.nn.Linear(8, 8)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(3))
        self.unused = torch.nn.Parameter(torch.ones(2, 2))
        self.layers[1].bias.requires_grad_(False)

    def forward(self, step, run=lambda layer, x: layer(x)):
        x = self.embed(torch.arange(step, step + 4, device=self.unused.device) % 9)
        for layer in [*self.layers, self.sometimes][: 3 + step % 2]:
            x = run(layer, x).tanh()
        return (x @ self.embed.weight.T).float().square().mean()


def train(model, opt, steps, bucket_bytes=None, loss=Net.__call__, after=lambda: None):
    for step in steps:
        if bucket_bytes is None:
            loss(model, step).backward()
            opt.step()
            opt.zero_grad()
        else:
            with opt.step_in_backward(bucket_bytes):
                loss(model, step).backward()
        after()


def assert_same(first, second):
    """Each is a model and its optimizer."""
    found = [[*model.parameters()] for model, _ in (first, second)]
    assert all(map(torch.equal, *found))
    for one, other in zip(*found, strict=True):
        entries = first[1].state.get(one), second[1].state.get(other)
        assert (entries[0] is None) == (entries[1] is None)
        assert all(torch.equal(value, entries[1][name]) for name, value in (entries[0] or {}).items())


def pair(make, device="cpu", dtype=torch.float32):
    return [(model := Net().to(device, dtype), make(model)) for _ in range(2)]


def adamw(model, **options):
    return ours.AdamW(model.named_parameters(), 0.1, **options)


@pytest.mark.parametrize("rule", [each.value for each in OptimizerType if each not in ("Prodigy", "FISTA")])
def test_every_rule_gives_the_bits_of_an_ordinary_step(rule):
    def make(model):
        params = [x for x in model.parameters() if x.ndim == 2 or "Muon" not in rule]
        return getattr(ours, rule)(params, 0.05, backend="numpy", ema_decay=0.5)

    plain, early = pair(make)
    train(*plain, range(4), after=plain[0].zero_grad)
    train(*early, range(4), SMALL, after=early[0].zero_grad)
    assert_same(plain, early)


@pytest.mark.parametrize(
    "options",
    [{"state_dtype": "int8", "rounding": "stochastic"}, {"clip_norm": 0.01, "clip_scope": "array", "grad_scale": 2}],
    ids=["int8", "clipped"],
)
def test_so_do_the_formats_on_each_backend_with_a_scheduler_and_any_size_of_bucket(options, backend, device):
    def run(bucket_bytes):
        opt = adamw(model := Net().to(device, torch.bfloat16), backend=backend, **options)
        train(model, opt, range(4), bucket_bytes, after=torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, 9).step)
        assert all(each.grad is None for each in model.parameters())
        return model, opt

    plain = run(None)
    for bucket_bytes in (0, SMALL, 1 << 30):
        assert_same(plain, run(bucket_bytes))


def test_earlier_backward_passes_accumulate_also_where_the_last_gives_no_gradient():
    plain, early = pair(adamw)
    for (model, opt), bucket_bytes in ((plain, None), (early, SMALL)):
        for step in range(3):
            model(step + 1).backward()
            train(model, opt, [step], bucket_bytes)
    assert_same(plain, early)


def test_both_kinds_of_step_may_alternate_across_a_checkpoint_and_a_new_group():
    plain, early = pair(lambda model: ours.AdamW(model.layers.parameters(), 0.1, ema_decay=0.5))
    for (model, opt), sizes in ((plain, [None] * 5), (early, [SMALL, None, SMALL, SMALL, 2 * SMALL])):
        for step, bucket_bytes in enumerate(sizes):
            train(model, opt, [step], bucket_bytes, after=model.zero_grad)
            if step == 2:
                opt.load_state_dict(copy.deepcopy(opt.state_dict()))
                opt.add_param_group({"params": model.sometimes.parameters(), "lr": 0.2})
    assert_same(plain, early)


@pytest.mark.parametrize("how", ["reentrant", "checkpointed", "compiled"])
def test_the_model_may_be_recomputed_or_compiled(how):
    def run(layer, x):
        if how == "compiled":
            return torch.compile(layer, backend="aot_eager")(x)
        return checkpoint(layer, x, use_reentrant=how == "reentrant")

    plain, early = pair(adamw)
    for both, bucket_bytes in ((plain, None), (early, 0)):
        train(*both, range(3), bucket_bytes, lambda model, step: model(step, run))
    assert_same(plain, early)


@pytest.mark.parametrize("kind", ["Combined", "MuonAdamW"])
def test_several_rules_step_in_one_block_and_count_as_one_step(kind):
    def make(model):
        if kind == "MuonAdamW":
            return ours.MuonAdamW(model, 0.1)
        matrices, vectors = ([x for x in model.parameters() if x.ndim == ndim] for ndim in (2, 1))
        return ours.Combined(ours.Lion(matrices, 0.1), ours.AdamW(vectors, 0.1))

    (plain, early), calls = pair(make), []
    for name, each in (("all", early[1]), ("first", early[1].optimizers[0])):
        each.register_step_pre_hook(lambda *_, name=name: calls.append(f"before {name}"))
        each.register_step_post_hook(lambda *_, name=name: calls.append(f"after {name}"))
    for both, bucket_bytes in ((plain, None), (early, SMALL)):
        train(*both, range(3), bucket_bytes, after=torch.optim.lr_scheduler.StepLR(both[1], 1).step)
    assert_same(plain, early)
    assert calls == ["before all", "before first", "after first", "after all"] * 3


def test_sparse_gradients_step_their_rows():
    def make(model):
        model.embed.sparse = True
        return ours.SparseAdam(model.embed.parameters(), 0.1)

    plain, early = pair(make)
    for both, bucket_bytes in ((plain, None), (early, 0)):
        train(*both, range(3), bucket_bytes, lambda model, step: model.embed(torch.tensor([step, 5, 5])).square().sum())
    assert_same(plain, early)


@pytest.mark.parametrize("order", [range(8), [3, 7, 0, 4, 1, 6, 2, 5]], ids=["same", "another"])
def test_gradients_never_take_more_than_a_bucket_in_whichever_order_they_come(order):
    params, alive, most = [torch.ones(25, requires_grad=True) for _ in range(8)], [], []
    opt = ours.SGD(params, 0.1)
    for param in params:
        param.register_post_accumulate_grad_hook(lambda param: alive.append(weakref.ref(param.grad.untyped_storage())))
        param.register_post_accumulate_grad_hook(lambda _: most.append(sum(ref() is not None for ref in alive)))
    for each in (range(8), order, order):
        x = torch.ones(25)
        for at in each:
            x = x * params[at]
        with opt.step_in_backward(bucket_bytes=300):
            x.sum().backward()
    assert (max(most), [int(opt.state[param]["step"]) for param in params]) == (3, [3] * 8)


def test_later_steps_make_no_plan(work):
    opt = adamw(model := Net())
    train(model, opt, range(2), SMALL)
    work.clear()
    train(model, opt, range(2, 6), SMALL, after=torch.optim.lr_scheduler.StepLR(opt, 1).step)
    assert not work


def test_each_bucket_takes_two_launches_and_no_wait_also_in_a_graph(cuda, trace):
    def run(in_a_graph):
        params = [torch.full((64,), 2.0, device=cuda, requires_grad=True) for _ in range(6)]
        opt = ours.AdamW(params, 0.1)

        def step():
            with opt.step_in_backward(bucket_bytes=512):
                sum(each.square().sum() for each in params).backward()

        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            step()
        torch.cuda.synchronize()
        with trace() as counts:
            step()
        assert (len(counts.launches), counts.syncs) == (6, 0)
        if in_a_graph:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        graph.replay() if in_a_graph else step()
        return flat(params).tolist()

    assert run(in_a_graph=True) == run(in_a_graph=False)


class Clipping(ours.SGD):
    def step(self):
        super().step()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda model: adamw(model, clip_norm=1), "clip_norm needs all gradients"),
        (lambda model: ours.Combined(adamw(model), clip_norm=1), "clip_norm needs all gradients"),
        (lambda model: adamw(model, skip_nonfinite=True), "skip_nonfinite needs all gradients"),
        (lambda model: ours.Prodigy(model.parameters()), "Prodigy needs all gradients"),
        (lambda model: adamw(model.half()), "float16 gradients need a loss scale"),
        (lambda model: Clipping(model.parameters()), r"no step\(\) of its own in Clipping"),
        (lambda model: adamw(model.to("meta")), "expected a CPU or CUDA tensor"),
    ],
)
def test_what_needs_all_gradients_is_refused_on_entering(make, cause):
    opt = make(Net())
    with pytest.raises((TypeError, ValueError), match=cause), opt.step_in_backward():
        pytest.fail("entered")


def test_an_enabled_grad_scaler_is_refused_before_anything_is_written():
    opt, before = adamw(model := Net()), flat(Net().parameters())
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(RuntimeError, match="an enabled GradScaler") as caught, opt.step_in_backward(SMALL):
        scaler.scale(model(0)).backward()
    assert "has changed no parameter" in caught.value.__notes__[0]
    assert (flat(model.parameters()) == before).all()
    del caught
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    train(model, opt, [0], SMALL, lambda model, step: scaler.scale(model(step)))
    assert (flat(model.parameters()) != before).any()


def test_a_second_gradient_is_refused_and_leaves_no_hook():
    opt = ours.SGD({"w": (w := torch.ones(2, requires_grad=True))}.items(), 1)
    with pytest.raises(RuntimeError, match="parameter 'w' got a second gradient") as caught, opt.step_in_backward(0):
        [w.sum().backward() for _ in range(2)]
    assert caught.value.__notes__ == ["step_in_backward has already stepped 1 of 1 parameters, and no others."]
    w.sum().backward()
    assert (w.tolist(), w.grad.tolist()) == ([0, 0], [2, 2])
    opt.step()
    assert w.tolist() == [-2, -2]


@pytest.mark.parametrize("call", ["step", "state_dict", "reset", "add_param_group", "step_in_backward"])
def test_no_other_use_of_the_optimizer_is_allowed_in_the_block(call):
    opt = adamw(Net())
    with pytest.raises(RuntimeError, match="outside the block of step_in_backward"), opt.step_in_backward():
        getattr(opt, call)(*[{"params": []}] * (call == "add_param_group")).__enter__()


def test_the_optimizer_is_freed_after_a_block():
    train(model := Net(), opt := adamw(model), [0], SMALL)
    gone = weakref.ref(opt)
    del opt
    gc.collect()
    assert gone() is None


def renormed(layer, x):
    layer.weight.data = layer.weight.data.renorm(2, 0, 100)
    return layer(x)


@pytest.mark.parametrize(
    "run",
    [
        lambda layer, x: checkpoint(renormed, layer, x, use_reentrant=False),
        lambda layer, x: layer(x @ layer.weight.data),
        lambda layer, x: layer(x @ layer.weight.detach()),
    ],
    ids=["moved in the backward pass", "read as data", "detached"],
)
def test_a_weight_may_be_moved_or_read_outside_autograd(run):
    plain, early = pair(adamw)
    for both, bucket_bytes in ((plain, None), (early, 0)):
        train(*both, range(3), bucket_bytes, lambda model, step: model(step, run))
    assert_same(plain, early)


def test_a_grad_scaler_that_is_first_used_later_is_refused_too():
    opt, scaler = adamw(model := Net()), torch.amp.GradScaler("cpu")
    train(model, opt, range(2), SMALL)
    with pytest.raises(RuntimeError, match="an enabled GradScaler"):
        train(model, opt, [2], SMALL, lambda model, step: scaler.scale(model(step)))


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        (lambda model, opt: opt.zero_grad(), "was dropped before its step"),
        (lambda model, opt: model(0).backward(), "got a second gradient"),
        (lambda model, opt: adamw(model).step_in_backward().__enter__(), "found one in two"),
    ],
    ids=["zero_grad", "backward", "another block"],
)
def test_a_line_that_would_spoil_later_steps_is_refused_in_the_first(then, cause):
    opt = adamw(model := Net())
    with pytest.raises(RuntimeError, match=cause), opt.step_in_backward():
        (model(0).backward(), then(model, opt))
    assert (flat(model.parameters()) == flat(Net().parameters())).all()
