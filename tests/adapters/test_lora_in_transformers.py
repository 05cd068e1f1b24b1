"""distilgpt2 with LoRA in Transformers, and in TRL if that is installed. As a script, it trains."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kit import same_weights

import hooklib as hl

NAME = "distilbert/distilgpt2"


def build(kind, folder, model=None):
    import peft
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1, fan_in_fan_out=True)
    model = model or peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(NAME), config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = torch.tensor(tokenizer(torch.optim.SGD.__doc__).input_ids[:320])
    data = [{"input_ids": part, "labels": part} for part in ids.view(20, 16).tolist()]
    options = {"max_steps": 12, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1}
    options |= {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 1, "use_cpu": True}
    options |= {"learning_rate": 0.003, "lr_scheduler_type": "constant", "report_to": "none", "disable_tqdm": True}
    if kind == "transformers":
        sets = {"near": data[16:18], "far": data[18:]}
        return transformers.Trainer(model, transformers.TrainingArguments(folder, **options), None, data[:16], sets)
    import datasets
    import trl

    train, near, far = (datasets.Dataset.from_list(part) for part in (data[:16], data[16:18], data[18:]))
    arguments = trl.SFTConfig(folder, bf16=False, gradient_checkpointing=False, **options)
    return trl.SFTTrainer(model, arguments, None, train, {"near": near, "far": far}, tokenizer)


def train(kind, folder, killed_at):
    from hooklib.adapters.transformers import attach_trainer

    def poison(module, args, output):
        return output * torch.nan if trainer.state.global_step == 4 and module.training else output

    trainer = build(kind, folder)
    trainer.model.get_input_embeddings().register_forward_hook(poison)
    hooks = [
        *(hl.EMA(0.5), hl.GradNorm(), hl.Recover(every=2, snapshot_every=2), hl.SaveBest("val_far_loss")),
        hl.ReduceLROnPlateau("val_far_loss", min_delta=9, patience=2, factor=0.5),
        (lambda: os.kill(os.getpid(), signal.SIGKILL)) | hl.on(hl.BatchCompleted) | hl.after(step=killed_at),
    ]
    callback = attach_trainer(hooks, trainer)
    trainer.train(resume_from_checkpoint=any(Path(folder).glob("checkpoint-*")))
    callback.run.history.save(f"{folder}.json")


@pytest.mark.download
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["transformers", "trl"])
def test_a_killed_fine_tune_resumes_exactly_and_its_best_folder_earns_its_value(kind):
    import peft
    import transformers

    pytest.importorskip(kind)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    runs = [("whole", "99"), ("run", "6"), ("run", "99")]
    codes = [subprocess.run([sys.executable, __file__, kind, *run], env=environment).returncode for run in runs]
    assert codes == [0, -signal.SIGKILL, 0]
    for options in ({}, {"averaged": True}):
        same_weights(*(hl.load_weights(f"{folder}/checkpoint-12", **options) for folder in ("run", "whole")))
    history = hl.History.load("run.json")
    assert history["val_far_loss"] == hl.History.load("whole.json")["val_far_loss"]
    assert any(decision.directive.rollback_tags for decision in history.decisions)

    (best,) = Path("run").glob("best-*")
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(NAME), best)
    assert build(kind, "scratch", model).evaluate()["eval_far_loss"] == pytest.approx(min(history["val_far_loss"]))
    logs = json.loads(Path("run/checkpoint-12/trainer_state.json").read_text())["log_history"]
    assert [log["learning_rate"] for log in logs if "loss" in log] == history["lr"]
    assert history["lr"][-1] == 0.003 / 4
    assert [log["grad_norm"] for log in logs if "loss" in log][-1] == history["grad_norm"][-1]


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]))
