"""Real MLflow and W&B, each writing to a folder."""

import json
import struct
from pathlib import Path

import pytest
import torch

import hooklib as hl


def test_mlflows_file_store_takes_every_value(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    import mlflow

    mlflow.set_tracking_uri(Path("mlruns").absolute().as_uri())
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)]} for _ in range(2)], lr=1.0)
    with mlflow.start_run() as active:
        run = hl.attach([hl.log_to(mlflow.log_metrics), hl.scale_lr(0.5, group=1)], optimizer=optimizer)
        for epoch in run.epochs(2):
            optimizer.step()
            run.report({"recall@5": epoch, "loss/aux": 3} | ({"loss": 7} if epoch == 2 else {}))
    client = mlflow.MlflowClient()
    logged = {
        name: [metric.value for metric in client.get_metric_history(active.info.run_id, name)]
        for name in client.get_run(active.info.run_id).data.metrics
    }
    rates = {"lr": [1, 1], "lr_0": [1, 1], "lr_1": [1, 0.5]}
    assert logged == {"epoch": [1, 2], "recall_at_5": [1, 2], "loss/aux": [3, 3], "loss_": [7], **rates}


def recorded_by_wandb():
    from wandb.proto.wandb_internal_pb2 import Record

    raw = next(Path("wandb").glob("offline*/*.wandb")).read_bytes()
    start = 7
    while start + 7 <= len(raw):
        (size,) = struct.unpack("<H", raw[start + 4 : start + 6])
        record = Record.FromString(raw[start + 7 : start + 7 + size])
        start += 7 + size
        yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


def test_wandb_takes_every_row_beside_the_loops_own_logs(monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    hook = hl.log_to(wandb.log)
    with pytest.raises(ValueError, match=r"wandb.init"):
        hl.attach([hook]).report(loss=1)
    quiet = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True, "disable_git": True}
    with wandb.init(dir=".", settings=wandb.Settings(console="off", **quiet)):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        run = hl.attach([hook], optimizer=optimizer)
        for epoch in run.epochs(2):
            for _ in range(3):
                wandb.log({"batch_loss": 1.0})
            optimizer.step()
            run.report(val_loss=epoch)
            run.report(val_loss=epoch + 0.5)
    wandb.teardown()
    rows = [(row["step"], row["val_loss"]) for row in recorded_by_wandb() if "val_loss" in row]
    assert rows == [(1, 1), (1, 1.5), (2, 2), (2, 2.5)]


def test_without_step_a_function_gets_the_whole_row():
    hl.replay([hl.log_to((rows := []).append, step=False)], {"loss": [0.5], "step": [10]})
    assert rows == [{"epoch": 1, "step": 10, "loss": 0.5, "lr": 1.0}]
