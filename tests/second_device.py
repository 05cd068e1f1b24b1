"""A device that is not the CPU, on any machine: torch's lazy tensors, made as strict as CUDA's."""

import contextlib
import functools

import torch
import torch._lazy
import torch._lazy.ts_backend
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CROSSING = {"to", "copy_", "__getitem__", "_has_compatible_shallow_copy_type", "__set__", "module_load"}


class OneDevice(TorchFunctionMode):
    """As on CUDA, a single number may stay on the host."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device.type for tensor in tensors if tensor.ndim or not tensor.is_cpu}
        if len(devices) > 1 and function.__name__ not in CROSSING:
            raise RuntimeError(f"{function.__name__} got tensors on {sorted(devices)}")
        if function.__name__ in ("div", "mul") and type(args[1]) in (int, float) and devices == {"lazy"}:
            args = (args[0], args[0].new_tensor(args[1]))  # or the lazy backward pass takes it for a double
        if function is torch.nn.functional.batch_norm and devices == {"lazy"}:
            return batch_norm(*args, **kwargs)
        return function(*args, **(kwargs or {}))


def batch_norm(inputs, running_mean, running_var, weight, bias, training, momentum, eps):
    """The lazy device's own leaves the statistics as they are."""
    mean, variance = running_mean, running_var
    if training:
        mean, variance = inputs.mean(0), inputs.var(0, correction=0)
        with torch.no_grad():
            running_mean.copy_(running_mean.lerp(mean, momentum))
            running_var.copy_(running_var.lerp(inputs.var(0), momentum))
    return (inputs - mean) * (variance + torch.full_like(variance, eps)).rsqrt() * weight + bias


@contextlib.contextmanager
def second_device():
    _start()
    with register_optimizer_step_post_hook(lambda *_: torch._lazy.mark_step()), OneDevice():
        yield "lazy"


@functools.cache
def _start():
    torch._lazy.ts_backend.init()
