import pickle

import keras
import numpy as np
import pytest
import skorch
import torch
from hosts import Job, in_ignite, in_keras, in_lightning, in_transformers
from kit import dataset, mlp, recorder, same_weights
from sklearn.model_selection import GridSearchCV

import hooklib as hl
from hooklib.adapters import Bridge, Host, Rate
from hooklib.adapters import keras as keras_adapter
from hooklib.adapters import skorch as skorch_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "error::hooklib.HooklibWarning")
X, Y = (tensor.numpy() for tensor in dataset(64).tensors)


def keras_model(rate=0.5, **options):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((4,)), keras.layers.Dense(16, "relu"), keras.layers.BatchNormalization()]
    model = keras.Sequential([*layers, keras.layers.Dropout(0.1), keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.SGD(rate), "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def fit(model, *callbacks, **options):
    options = {"epochs": 30, "validation_split": 0.25, "batch_size": 16, "shuffle": False, "verbose": 0} | options
    return model.fit(X, Y, callbacks=list(callbacks), **options).history


def weights(model):
    return [weight.tolist() for weight in model.get_weights()]


def test_in_keras_they_equal_kerass_own_two_callbacks():
    own = [keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=0)]
    own += [keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)]
    expected = fit(reference := keras_model(), *own)
    hooks = [hl.ReduceLROnPlateau(patience=2, factor=0.5), hl.EarlyStopping(patience=5, restore_best=True)]
    fit(model := keras_model(), callback := keras_adapter.HooksCallback(hooks))
    history = callback.run.history
    assert (history["val_loss"], history["lr"]) == (expected["val_loss"], expected["learning_rate"])
    assert (len(set(history["lr"])), history.stop_reason is not None) == (3, True)
    assert weights(model) == weights(reference)
    assert float(model.optimizer.learning_rate) == callback.run.lr[0]


@pytest.mark.parametrize("order", [1, -1])
def test_a_scheduler_that_reads_the_rate_does_not_repeat_a_cut(order):
    callback = keras_adapter.HooksCallback([hl.scale_lr(0.5) | hl.once()])
    fit(
        model := keras_model(1.0),
        *[keras.callbacks.LearningRateScheduler(lambda e, lr: lr * 0.9), callback][::order],
        epochs=3,
    )
    assert callback.run.history["lr"] == pytest.approx([0.9, 0.405, 0.3645])
    assert float(model.optimizer.learning_rate) == pytest.approx(0.3645)


def test_a_schedule_object_allows_no_cuts_but_shows_its_rate():
    schedule = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    with pytest.raises(ValueError, match="ReduceLROnPlateau.*Keras.*plain number"):
        fit(keras_model(schedule), keras_adapter.HooksCallback([hl.ReduceLROnPlateau()]))
    fit(keras_model(schedule), callback := keras_adapter.HooksCallback([]), epochs=2)
    assert callback.run.history["lr"] == pytest.approx([0.5**2, 0.5**5])


def test_several_steps_in_one_execution_and_no_validation():
    watch, seen = recorder(hl.OptimizerStepCompleted, read=lambda event: event.step)
    callback = keras_adapter.HooksCallback([watch, hl.EarlyStopping("loss", patience=1, min_delta=9)])
    fit(keras_model(steps_per_execution=3), callback, validation_split=0)
    assert (seen, callback.run.history.columns) == ([*range(1, 9)], ["epoch", "step", "accuracy", "train_loss", "lr"])


def test_keras_resumes_the_hooks_state():
    def job(epochs, **options):
        return Job([hl.ReduceLROnPlateau(patience=2, factor=0.5), hl.EMA(0.5)], [4, 2, 3, 3, 1, 3], epochs, **options)

    in_keras(job(4))
    resumed, unbroken = job(6, resume=True), job(6, folder="unbroken")
    assert in_keras(resumed).rows == [pytest.approx(row) for row in in_keras(unbroken)]
    assert resumed.model.w.item() == pytest.approx(unbroken.model.w.item())


def test_kept_weights_go_into_a_model_that_is_built_again():
    fit(first := keras_model(), callback := keras_adapter.HooksCallback([hl.KeepBest(min_delta=0)]), epochs=9)
    state = pickle.loads(pickle.dumps(callback.state_dict()))
    (again := keras_adapter.HooksCallback([hl.KeepBest(min_delta=0)])).load_state_dict(state)
    fit(second := keras_model(), keras.callbacks.LambdaCallback(), again, epochs=9, initial_epoch=9)
    assert weights(second) == weights(first)


def net(*hooks, **options):
    callbacks = [("hooks", skorch_adapter.HooksCallback(list(hooks))), *options.pop("callbacks", [])]
    options = {"criterion": torch.nn.CrossEntropyLoss, "lr": 0.5, "max_epochs": 4, "verbose": 0} | options
    return skorch.NeuralNetClassifier(mlp(), callbacks=callbacks, batch_size=16, **options)


def run_of(fitted):
    return dict(fitted.callbacks_)["hooks"].run


def cuts():
    return [hl.ReduceLROnPlateau(patience=3, min_delta=9, factor=0.5), hl.EMA(0.5)]


def test_a_fitted_net_pickles_and_partial_fit_goes_on():
    unbroken = net(*cuts(), max_epochs=8).fit(X, Y)
    fitted = net(*cuts()).fit(X, Y)
    copied = pickle.loads(pickle.dumps(fitted))
    assert run_of(copied).history == run_of(fitted).history
    for one in (fitted, copied):
        assert run_of(one.partial_fit(X, Y)).history == run_of(unbroken).history
        same_weights(one.module_, unbroken.module_)
    assert run_of(fitted.fit(X, Y)).history["lr"] == [0.5] * 4


def test_a_grid_search():
    estimator = net(hl.EarlyStopping(patience=1, min_delta=9, restore_best=True))
    search = GridSearchCV(estimator, {"lr": [0.1, 0.2]}, cv=2, error_score="raise").fit(X, Y)
    assert run_of(search.best_estimator_).history["lr"] == [search.best_params_["lr"]] * 2


def test_skorchs_own_plateau_scheduler_does_not_repeat_a_cut():
    plateau = skorch.callbacks.LRScheduler("ReduceLROnPlateau", patience=1, threshold=9, threshold_mode="abs")
    fitted = net(hl.scale_lr(0.5) | hl.once(), callbacks=[plateau]).fit(X, Y)
    assert run_of(fitted).history["lr"] == pytest.approx([0.5, 0.25, 0.25, 0.025])
    assert fitted.optimizer_.param_groups[0]["lr"] == pytest.approx(0.025)


@pytest.mark.parametrize("host", [in_lightning, in_transformers, in_ignite])
def test_after_a_fit_the_hosts_optimizer_shows_the_real_rate(host):
    host(job := Job([hl.scale_lr(0.5) | hl.once()], [1, 1], 2))
    assert job.optimizer.param_groups[0]["lr"] == pytest.approx(0.5 * 0.9**4)


@pytest.mark.parametrize(
    "hook",
    [hl.skip_step() | hl.on(hl.EpochStarted), hl.saving_hook, hl.stop(), hl.scale_lr(0.5), hl.EMA(), hl.GradNorm()],
    ids=repr,
)
def test_a_bridge_refuses_what_its_host_has_not_declared(hook):
    with pytest.raises(ValueError, match="bare"):
        Bridge([hook], Host("bare", obeys=()), optimizer=Rate(lambda: np.float32(0.1)))
