import io

import pytest
import torch

import optim_gpu.torch as ours

from ..support import assert_close

IN_TORCH = ["SGD", "RMSprop", "Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam"]
NAMES = [*IN_TORCH, "Lion", "LAMB"]
SHAPES = [(5, 32), (33,), (), (0, 2)]

in_torch = pytest.mark.parametrize("name", IN_TORCH)


def needs_the_pinned_torch(where=True):
    """For a comparison with something that older versions of torch lack."""
    if where and torch.__version__ < "2.13":
        pytest.skip("compares with torch 2.13")


def stateful(name):
    return {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}


def parameters(device, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator, dtype=dtype).to(device)) for shape in shapes]


def pair(name, device, dtype=torch.float32, **options):
    """Ours and torch's, on equal weights."""
    return [getattr(module, name)(parameters(device, dtype), **options) for module in (ours, torch.optim)]


def weights(opt):
    return [param for group in opt.param_groups for param in group["params"]]


def give_gradients(opt, seed):
    """New tensors at each step."""
    generator = torch.Generator().manual_seed(100 + seed)
    for param in weights(opt):
        param.grad = torch.randn(param.shape, generator=generator, dtype=param.dtype).to(param.device)


def run(*optimizers, steps):
    for seed in range(steps) if isinstance(steps, int) else steps:
        for opt in optimizers:
            give_gradients(opt, seed)
            opt.step()


def flat(tensors):
    return torch.cat([each.detach().cpu().flatten() for each in tensors]).numpy()


def assert_agree(opt, other, steps, dtype=None):
    assert_close(flat(weights(opt)), flat(weights(other)), steps, dtype)


def bits(opt):
    """Equal only if every bit and dtype of the weights and the state is."""

    def frozen(tensor):
        values = tensor.detach().cpu().reshape(-1)
        return (
            tensor.dtype,
            tensor.shape,
            values.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist() if values.numel() else [],
        )

    return [(frozen(p), {name: frozen(x) for name, x in opt.state.get(p, {}).items()}) for p in weights(opt)]


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)
