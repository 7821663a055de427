"""The mistakes that ports make, planted in one module of a torch model."""

import contextlib

import torch

from tenspan.testing import Trace


def scaled(output, module):
    return output * 1.05


def missing_bias(output, module):
    return output - module.bias


def shifted(output, module):
    return output.roll(1, dims=-2)


def one_bad_token(output, module):
    output = output.clone()
    output[..., output.shape[-2] // 2, :] = 0
    return output


def one_bad_channel(output, module):
    output = output.clone()
    output[..., 7] *= -1
    return output


@contextlib.contextmanager
def planted(model, name, fault):
    """Within the block, `fault` changes the output of the submodule `name`."""
    module = model.get_submodule(name)
    # First among the hooks, so that a trace sees the faulty output.
    with module.register_forward_hook(lambda _, __, out: fault(out, module), prepend=True):
        yield


def traced(model, tokens):
    """The output of the model and of each of its submodules."""
    with torch.no_grad(), Trace().watch(model) as trace:
        model(torch.tensor([tokens]))
    return trace
