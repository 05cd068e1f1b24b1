"""What a GPU would show, as far as the CPU can: kept values are copies, and calls suit any device."""

import gc
from unittest import mock

import pytest
import torch
from kit import batches, mlp, recorder, same_weights, trainer
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import cross_entropy, mse_loss
from torchmetrics.classification import MulticlassAUROC

import hooklib as hl


def test_no_loss_or_reported_value_keeps_its_buffer_alive():
    def loss_fn(outputs, targets):
        loss = mse_loss(outputs, targets)
        errors = (outputs - targets).detach().flatten()
        buffers.extend(StorageWeakRef(one.untyped_storage()) for one in (loss, errors))
        return {"loss": loss, "error": errors[0], "weight": errors.abs_()[1]}

    def count(event):
        gc.collect()
        alive.append(sum(not buffer.expired() for buffer in buffers))

    buffers, alive = [], []
    data = [(torch.randn(8, 4), torch.randn(8, 3))] * 20
    trainer(count | hl.on(hl.BatchCompleted) | hl.call_every(19), loss_fn=loss_fn).fit(data, max_epochs=1)
    assert alive[0] <= 2


@pytest.mark.parametrize(
    ("loss_fn", "hooks"),
    [
        (cross_entropy, []),
        (nn.CrossEntropyLoss(label_smoothing=0.1), []),
        (nn.NLLLoss(), []),
        (cross_entropy, [hl.map_loss(lambda loss, event: mse_loss(event.outputs, event.outputs + 1))]),
    ],
)
def test_a_kept_loss_holds_one_number(loss_fn, hooks):
    hook, sizes = recorder(hl.BatchCompleted, read=lambda event: event.loss.untyped_storage().nbytes())
    trainer(hook, *hooks, loss_fn=loss_fn).fit(batches(2), max_epochs=1)
    assert sizes == [4, 4]


def test_a_reported_parameter_is_the_mean_of_its_values():
    model = nn.Linear(1, 1)
    model.heat = nn.Parameter(torch.tensor(10.0))
    fitted = trainer(model=model, loss_fn=None, step_fn=lambda m, batch: {"loss": 10 * m.heat, "heat": m.heat})
    assert fitted.fit([torch.ones(2)] * 10, max_epochs=1)["train_heat"] == [5.5]


class Overwritten(torch.autograd.Function):
    """Like a CUDA graph, it gives its result and the gradients in memory that the next call writes over."""

    @staticmethod
    def forward(context, memory, inputs, weight):
        context.memory, context.inputs = memory, inputs
        memory["grad"].fill_(torch.nan)
        return memory["outputs"].copy_(inputs @ weight).data

    @staticmethod
    def backward(context, grad):
        return None, None, context.memory["grad"].copy_(context.inputs.T @ grad).data


class Product(nn.Module):
    def __init__(self, graphed):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(12.0).reshape(4, 3).cos())
        self.memory = {"outputs": torch.empty(8, 3), "grad": torch.empty(4, 3)} if graphed else None

    def forward(self, inputs):
        return Overwritten.apply(self.memory, inputs, self.weight) if self.memory else inputs @ self.weight

    def get_compiler_config(self):
        return {"triton.cudagraphs": bool(self.memory)}


@pytest.mark.parametrize("hooks", [list, lambda: [hl.SAM()]], ids=["plain", "SAM"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_results_that_the_next_pass_overwrites(accumulate, hooks):
    def fit(graphed):
        fitted = trainer(*hooks(), model=Product(graphed), accumulate=accumulate, metrics={"auroc": MulticlassAUROC(3)})
        return fitted.fit(batches(7), batches(), max_epochs=2).rows

    assert fit(graphed=True) == fit(graphed=False)


def test_each_foreach_call_has_one_dtype_in_each_list():
    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__.startswith("_foreach"):
                lists = [one for one in args if isinstance(one, list | tuple)]
                calls[function.__name__] = max(calls.get(function.__name__, 1), *map(dtypes, lists))
            return function(*args, **(kwargs or {}))

    def dtypes(tensors):
        return len({tensor.dtype for tensor in tensors})

    calls = {}
    model = mlp()
    model[0].bfloat16()
    fitted = trainer(hl.EMA(), hl.SAM(), hl.GradientNoise(0.1), model=model, precision="bf16", accumulate=3)
    with Spy():
        fitted.fit(batches(), batches(), max_epochs=2)
    assert {"_foreach_copy_", "_foreach_lerp_", "_foreach_add_", "_foreach_mul_"} <= calls.keys()
    assert set(calls.values()) == {1}


def test_with_one_visible_gpu_each_task_takes_that_one(monkeypatch):
    from hooklib.backend.devices import choose

    monkeypatch.setenv("LOCAL_RANK", "1")
    for count, index in [(1, 0), (2, 1)]:
        gpus = {"is_available": lambda: True, "device_count": lambda n=count: n, "current_device": lambda: 0}
        with mock.patch.multiple("torch.cuda", **gpus):
            assert choose("auto") == torch.device("cuda", index)


@pytest.mark.parametrize("variables", [{"SLURM_NTASKS": "4", "SLURM_PROCID": "3"}, {"OMPI_COMM_WORLD_SIZE": "4"}])
def test_tasks_without_a_process_group_draw_a_warning(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.warns(hl.HooklibWarning, match="4 tasks but no process group.*torchrun"):
        trainer()


def test_a_loss_with_running_state_resumes():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(3))

        def forward(self, outputs, targets):
            self.centre = 0.5 * self.centre + outputs.detach().mean(0)
            return cross_entropy(outputs - self.centre, targets)

    def fit(folder, epochs):
        (fitted := trainer(loss_fn=Centred(), checkpoint_dir=folder)).fit(batches(), max_epochs=epochs, resume=True)
        return fitted.model

    fit("run", 1)
    same_weights(fit("run", 2), fit("unbroken", 2))
