"""distilgpt2 with LoRA. Run as a script, this trains in a process of its own, which it may kill."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kit import same_weights

import hooklib as hl


def train(folder, killed_at):
    import peft
    import transformers

    torch.manual_seed(0)
    name = "distilbert/distilgpt2"
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1, fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), config)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(torch.optim.SGD.__doc__).input_ids[:160])
    data = [{"input_ids": part, "labels": part} for part in ids.view(10, 16)]
    hooks = [
        hl.EMA(0.5),
        hl.SaveBest(k=3),
        hl.saving_hook | hl.call_every(3, unit="step"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL)) | hl.on(hl.LossComputed) | hl.after(step=killed_at),
    ]
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.002)
    options = {"checkpoint_dir": folder, "save_frozen": False, "save_in_background": True, "device": "cpu"}
    loaders = torch.utils.data.DataLoader(data[:8], 2, shuffle=True), torch.utils.data.DataLoader(data[8:], 2)
    hl.Trainer(model, optimizer, hooks=hooks, **options).fit(*loaders, max_epochs=4, resume=True)


@pytest.mark.download
def test_a_killed_run_resumes_exactly_from_small_checkpoints():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    runs = [("whole", "99"), ("run", "9"), ("run", "99")]
    codes = [subprocess.run([sys.executable, __file__, *run], env=environment).returncode for run in runs]
    assert codes == [0, -signal.SIGKILL, 0]
    for options in ({}, {"averaged": True}, {"tag": "best"}):
        same_weights(hl.load_weights("run", **options), hl.load_weights("whole", **options))
    adapter = sum(tensor.nbytes for tensor in hl.load_weights("run").values())
    assert adapter < 400_000
    assert len(list(Path("run").glob("best*"))) == 3
    assert max(path.stat().st_size for path in Path("run").glob("*.pt")) < 6 * adapter + 100_000


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
