"""A metric's name means the same in memory, in files and in hosts."""

from pathlib import Path

import pytest
import torch
from kit import batches, event, recorder, trainer

import hooklib as hl

LOWER = """
    val_loss_dice loss_iou decode.loss_dice val/box_loss DiceLoss valloss reward_loss Loss/Validation logloss
    validation_0-mlogloss binary_logloss l2 merror rmse val_MeanAbsolutePercentageError smape eval_wer cer PER eer
    perplexity bits_per_byte val_bpb top1_err error/top5 lpips fid hd95 abs_rel epe neg_log_likelihood
    val_CalibrationError cross_entropy
"""
HIGHER = """
    AP50 bbox/AP coco/bbox_mAP_50 metrics/mAP50-95(B) AR@100 mIoU val_MeanIoU aAcc mDice PQ accuracy/top1 top5 psnr
    eval_spearmanr spearman eval_pearson matthews_correlation SpearmanCorrCoef exact_match rougeLsum rouge1
    sacrebleu chrF++ meteor CIDEr pesq stoi si_sdr SI-SNR r2 R2Score explained_variance neg_mean_squared_error
    neg_log_loss ndcg@10 Recall@20 hits@10 MRR HR@10 aucpr average_precision roc_auc log_likelihood pass@1
    episodic_return charts/episodic_return rollout/ep_rew_mean eval/mean_reward success_rate win_rate returns
"""


@pytest.mark.parametrize(("names", "direction"), [(LOWER, "lower"), (HIGHER, "higher"), ("score foo_per_x", None)])
def test_the_usual_metrics_are_known(names, direction):
    names = names.split()
    assert {name: hl.MetricExtractor(name).get_metric_best_is() for name in names} == dict.fromkeys(names, direction)


def test_a_falling_loss_never_stops_a_run_whatever_it_is_made_of():
    assert hl.replay([hl.EarlyStopping(patience=1)], {"val_loss_dice": [0.9, 0.7, 0.5]}).stop_reason is None


def in_memory(hook, columns):
    return hl.replay([hook], columns)


def in_a_file(hook, columns):
    lines = [",".join(columns), *(",".join(map(str, row)) for row in zip(*columns.values(), strict=True))]
    Path("log.csv").write_text("\n".join(lines))
    return hl.replay([hook], "log.csv")


def in_a_loop(hook, columns):
    run = hl.attach([hook])
    for epoch in run.epochs(3):
        run.report({name: values[epoch - 1] for name, values in columns.items()})
    return run.history


def watches(source, wanted, names, meant):
    """Only the metric that is meant gets worse."""
    columns = {name: [1, 2, 3] if name == meant else [3, 2, 1] for name in names}
    return len(source(hl.EarlyStopping(wanted, patience=1, mode="min"), columns)) == 2


every_source = pytest.mark.parametrize("source", [in_memory, in_a_file, in_a_loop])


@every_source
@pytest.mark.parametrize("wanted", [None, "rmse", "val_rmse", "RMSE/dev"])
@pytest.mark.parametrize("name", ["Validation RMSE", "rmse/val", "ValRMSE", "dev-rmse", "rmse_valid", "eval.rmse"])
def test_the_splits_word_may_have_any_place_case_and_separator(source, wanted, name):
    assert watches(source, wanted, ["train_rmse", "test_rmse", name], name)


@every_source
@pytest.mark.parametrize(
    ("wanted", "names", "meant"),
    [
        (None, ["train_loss", "val_rmse", "val_dice_loss"], "val_dice_loss"),
        (None, ["val_dice_loss", "val_loss"], "val_loss"),
        (None, ["train_loss", "val_time", "val_samples_per_second", "val_rmse"], "val_rmse"),
        (None, ["val_train_loss", "val_holdout_loss"], "val_holdout_loss"),
        (None, ["loss_scale", "rmse", "Loss/train"], "Loss/train"),
        (None, ["time", "learning_rate", "tokens", "iter", "fps", "foo"], "foo"),
        (None, ["reward_std_dev", "loss"], "loss"),
        (None, ["val_time", "val_loss_epoch"], "val_loss_epoch"),
        (None, ["test_loss"], "test_loss"),
        ("eval_loss", ["val_loss", "eval_loss"], "eval_loss"),
        ("time", ["val_loss", "time"], "time"),
        ("fraction_valid", ["train_fraction_valid", "val_fraction_valid"], "val_fraction_valid"),
    ],
)
def test_which_metric_is_watched(source, wanted, names, meant):
    assert watches(source, wanted, names, meant)


@every_source
def test_a_test_metric_never_stands_for_validation(source):
    with pytest.raises(hl.MetricNotFoundError, match="val_loss"):
        watches(source, "val_loss", ["test_loss"], None)
    with pytest.raises(ValueError, match="could mean train_loss or test_loss"):
        watches(source, None, ["test_loss", "train_loss"], "train_loss")


def test_a_clock_alone_is_not_watched():
    with pytest.raises(hl.MetricNotFoundError, match="takes time for clocks"):
        hl.replay([hl.EarlyStopping()], {"time": [1, 2]})
    run = hl.attach([hl.EarlyStopping(patience=1)])
    with pytest.warns(hl.HooklibWarning, match="waits for another"):
        run.report(time=1)
    run.report(time=2, loss=1), run.report(time=3, loss=2)
    assert run.history.stop_reason.startswith("loss has not improved")


def test_histories_and_events_read_names_as_monitors_do():
    hook, seen = recorder(hl.ValidationCompleted, read=lambda e: (e.metrics["val_loss"], e.total_loss, e.target_losses))
    history = hl.replay([hook], {"Loss/Dev": [2, 1], "Valid/Far-Set loss": [5, 6]})
    assert seen[0] == (2, 2, {"Far-Set": 5})
    assert (history["eval_loss"], history.best()["epoch"], "test_loss" in history) == ([2, 1], 2, False)


def test_a_resumed_monitor_keeps_the_metric_that_it_saved():
    def attached(metric):
        return hl.attach([hook := hl.EarlyStopping(metric) | hl.named("stopper")]), hook

    run, _ = attached("train_rmse")
    run.report(train_rmse=1, val_rmse=5)
    state = run.state_dict()
    state["hooks"] = {"stopper": state["hooks"]["stopper(train_rmse)"]}  # as 0.1.0 chose, given no name
    run, hook = attached(None)
    run.load_state_dict(state)
    run.report(train_rmse=2, val_rmse=6)
    assert (hook.monitor.metric_name, hook.monitor.history) == ("train_rmse", [1, 2])


def test_a_resumed_monitor_still_moves_to_a_validation_metric_that_is_new():
    run = hl.attach([hl.EarlyStopping()])
    run.report(train_loss=0.1)
    state = run.state_dict()
    run = hl.attach([hook := hl.EarlyStopping()])
    run.load_state_dict(state)
    with pytest.warns(hl.HooklibWarning, match="starts again on val_loss"):
        run.report(train_loss=0.1, val_loss=5)
    assert hook.monitor.history == [5]


@pytest.mark.parametrize(("val", "meant"), [(batches(), "val_loss"), ({"a": batches(), "b": batches()}, "val_a_loss")])
def test_the_trainers_own_loss_object_means_the_validation_loss(val, meant):
    loss = torch.nn.CrossEntropyLoss()
    history = trainer(hook := hl.EarlyStopping(loss), loss_fn=loss).fit(batches(), val, max_epochs=2)
    assert hook.monitor.history == history[meant]


def test_outside_a_run_names_are_read_in_the_same_way():
    assert hl.MetricExtractor().extract_metric_value(event(metrics={"time": 1, "Acc/val": 2})) == 2


def test_a_validation_metric_that_is_missing_is_not_taken_for_a_slip_for_the_training_one():
    with pytest.raises(hl.MetricNotFoundError, match="metric_names") as caught:
        hl.attach([hl.EarlyStopping("val_loss")]).report(train_loss=1.0)
    assert "Did you mean" not in str(caught.value)
