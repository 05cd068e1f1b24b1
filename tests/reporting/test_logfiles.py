import csv
import io
import json
import math
from pathlib import Path

import pandas as pd
import pytest

import hooklib as hl

CLEAN = "epoch,step,train_loss,val_loss\n1,1000,1.5,0.9\n2,2000,1.25,0.5\n3,3000,1.125,\n4,4000,1.0,0.75\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
JSON_LINES = """{"epoch": 1, "step": 1000, "train_loss": 1.5, "val_loss": 0.9}

{"epoch": 2, "step": 2000, "train_loss": 1.25}
{"epoch": 2, "step": 2000, "val_loss": 0.5}
{"epoch": 3, "step": 3000, "train_loss": 1.125, "val_loss": null}
{"epoch": 4, "step": 4000, "train_loss": 1.0, "val_loss": 0.75}
"""


def replayed(content, metric="val_loss"):
    Path("log.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return hl.replay([hl.EarlyStopping(metric, patience=1)], "log.txt")


@pytest.mark.parametrize(
    "content",
    [
        EUROPEAN,
        EUROPEAN.replace("000;", ".000;"),
        CLEAN.replace(",", "\t").replace("000", ",000"),
        CLEAN.replace(",", " , "),
        CLEAN.encode("utf-8-sig"),
        EUROPEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n\n,,,\n"),
        "Loss log, run 3, Tuesday, final, really\nExported,2024\n\n" + CLEAN,
        ("R\N{LATIN SMALL LETTER E WITH ACUTE}sultats;;;\n" + EUROPEAN).encode("cp1252"),
        "sep=;\n" + EUROPEAN,
        CLEAN.replace("epoch,step,train_loss,val_loss", " Epoch ,STEP,Train Loss,VAL  LOSS"),
        CLEAN.replace("1.125,", "1.125,NA"),
        CLEAN.replace("0.9", "90%").replace("0.5", "5E-01"),
        CLEAN.replace("3,3000", "epoch,step,train_loss,val_loss\n3,3000"),
        "\n".join(",".join(f'"{cell}"' for cell in line.split(";")) for line in EUROPEAN.splitlines()),
        JSON_LINES,
        JSON_LINES.encode("utf-16"),
    ],
)
def test_every_form_gives_the_result_of_the_clean_file(content):
    expected = replayed(CLEAN)
    assert (expected["val_loss"], expected.decisions[0].step) == ([0.9, 0.5, 0.75], 4000)
    assert replayed(content) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", "cp1251", "gbk", "cp932"])
@pytest.mark.parametrize("title", ["", "Результаты опыта\n", "実験の結果\n", "\N{ROCKET}\N{ROCKET} run\n", "€ “x” ™\n"])
def test_a_title_in_any_encoding_leaves_the_numbers_as_they_are(title, encoding):
    assert replayed((title + "val_loss\n2\n1\n").encode(encoding, "replace"))["val_loss"] == [2, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_names_and_numbers_beyond_ascii(encoding):
    minus = "-" if encoding == "cp1252" else "\N{MINUS SIGN}"
    history = replayed(f"step\tval_loss\tdurée\r\n1\N{NO-BREAK SPACE}000\t{minus}0.5\t3\r\n".encode(encoding))
    assert (history["step"], history["val_loss"], history["durée"]) == ([1000], [-0.5], [3])


def test_names_match_whatever_their_case_and_spacing():
    assert replayed("Val F1\n0,5\n0,25\n", "val_F1").stop_reason.startswith("val_f1 has not improved on 0.5")
    assert replayed("ValLoss\n1\n2\n").decisions[0].epoch == 2


def test_a_keras_log_counts_from_0_and_may_hold_nan():
    history = replayed(
        "epoch,accuracy,loss,val_accuracy,val_loss\r\n0,0.5,1.0,0.5,0.9\r\n1,0.6,0.9,NA,NA\r\n2,0.6,nan,0.1,nan\r\n"
    )
    assert (history["epoch"], math.isnan(history["val_loss"][1]), history.decisions[0].epoch) == ([1, 2, 3], True, 3)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (CLEAN.replace("0.5", "oops"), "line 3, column 'val_loss': 'oops' is not a number"),
        (CLEAN + "Total,,,\n", "line 6, column 'epoch'"),
        ("epoch;val_loss\n1;1,234\n", "line 2, column 'val_loss': the comma in '1,234' may mark decimals or thousands"),
        ("epoch;val_loss\n1;0.5\n2;0,4\n", "line 3, column 'val_loss'.*another decimal mark"),
        ("epoch,val_loss\n1,0,5\n", "line 2, column 3.*decimal comma"),
        ("epoch,val_loss,val_loss\n1,2,3\n", "twice"),
        ("epoch,val_loss,Val Loss\n1,2,3\n", "differ only in case"),
        ("epoch,val_loss\n2,1\n1,1\n", "line 3, column 'epoch'.*go back"),
        ("1,0.5\n2,0.4\n", "needs a header"),
        ("", "needs a header"),
        (JSON_LINES[:-9], r"line 6, column \d+"),
        (JSON_LINES.replace("0.75", '"bad"'), "line 6, column 'val_loss'"),
        ('{"a":' * 100_000, "too deeply"),
        (b"PK\x03\x04\x14\x00", "Save it as CSV"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_what_is_ambiguous_or_no_number_is_pointed_at(content, problem):
    with pytest.raises(ValueError, match=problem):
        replayed(content)


def test_a_column_of_text_is_left_out_with_a_warning():
    with pytest.warns(hl.HooklibWarning, match="column 'note'"):
        assert replayed("note,val_loss\nfirst,1\nsecond,2\n")["val_loss"] == [1, 2]


def test_a_file_past_the_limit_is_refused_unread():
    with open("huge.csv", "wb") as file:
        file.truncate(2**33)
    with pytest.raises(ValueError, match="larger than 512 MiB"):
        hl.replay([], "huge.csv")


LOSSES = [2.302, 1.875, 1.512]
TEXTS = {
    "gpus": ["0,1"] * 3,
    "devices": ["0,1", "2,3", "0"],
    "lists": ["0,1,2", "0,1", "0,1,2,3"],
    "note": ['a, b; "c"', "3,5", "two\nlines"],
    "run": ["#1", "#2", "#3"],
    "commit": ["1a2b3c4", "1234567", "e5e5e5e"],
    "date": ["01.02.2026", "02.02.2026", "03.02.2026"],
}


@pytest.mark.filterwarnings("ignore:.*taken for text")
@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("delimiter", "mark"), [(",", "."), (";", "."), ("\t", "."), (";", ","), ("\t", ",")])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_column_of_text_changes_no_number(name, delimiter, mark, quoting):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerow([name, "epoch", "val_loss", "lr"])
    for epoch, (cell, loss) in enumerate(zip(TEXTS[name], LOSSES, strict=True), start=1):
        rate = "0,01" if mark == "," else ""  # without it, 2,302 may well be 2302
        writer.writerow([cell, epoch, str(loss).replace(".", mark), rate])
    assert replayed(text.getvalue())["val_loss"] == LOSSES


@pytest.mark.parametrize("name", TEXTS)
def test_nor_does_it_in_json_lines(name):
    lines = [json.dumps({name: cell, "val_loss": loss}) for cell, loss in zip(TEXTS[name], LOSSES, strict=True)]
    with pytest.warns(hl.HooklibWarning, match=f"column '{name}'.*taken for text"):
        history = replayed("\n".join(lines))
    assert (history["val_loss"], name in history) == (LOSSES, False)


def test_thousands_stay_thousands_beside_a_column_of_decimals():
    history = replayed("step;reward;temperature\n1.000;1.200;0,5\n2.000;1.350;0,25\n", "reward")
    assert (history["step"], history["reward"], history["temperature"]) == ([1000, 2000], [1200, 1350], [0.5, 0.25])


@pytest.mark.parametrize("path", ["own.csv", "own.json", "logged.csv"])
def test_our_own_files_come_back_as_they_were_saved(path):
    run = hl.attach([hl.CSVLogger("logged.csv")])
    for epoch in run.epochs(2):
        run.report({"steps": 200, "0": 0.5, "val_mAP": epoch, " Val Loss ": 2.302})
        run.report({"Epoch": 7, "val_map": math.inf, "=a,b": 1e-30})
    run.history.save("own.csv"), run.history.save("own.json")
    assert hl.History.load(path).rows == run.history.rows
    assert hl.replay([], path).rows == hl.replay([], run.history).rows


def test_in_any_log_steps_beside_step_is_a_metric():
    assert hl.replay([], [{"step": 5, "steps": 200}]).rows[0] == {"epoch": 1, "step": 5, "steps": 200, "lr": 1}


def as_lines(rows):
    return "\n".join(map(json.dumps, rows))


def test_mmengines_validation_belongs_to_the_epoch_before():
    rows = []
    for epoch, top1 in enumerate([50, 80, 70, 70], start=1):
        rows += [{"loss": 1, "epoch": epoch, "step": 10 * epoch}, {"accuracy/top1": top1, "step": epoch}]
    (decision,) = replayed(as_lines(rows), "accuracy/top1").decisions
    assert (decision.epoch, decision.step) == (3, 30)


def test_training_rows_and_rates_without_an_epoch_belong_to_the_next():
    rows = []
    for epoch in range(2):
        rows += [{"lr-SGD": 0.1, "step": 10 * epoch}, {"loss": 1, "step": 10 * epoch + 5}]
        rows += [{"epoch": epoch, "step": 10 * epoch + 10, "val_loss": 2 - epoch}]
    Path("log.json").write_text(as_lines(rows))
    loaded = hl.History.load("log.json")
    assert [row["epoch"] for row in loaded if "loss" in row or "lr-SGD" in row] == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("recorded", "epochs"), [([0.2, 1.1, 2.1, 0.1, 1.1], [1, 2, 3, 3, 4]), ([0, 1, 2, 0, 1], [1, 2, 3, 4, 5])]
)
def test_epochs_that_start_again_while_the_steps_go_on_are_one_resumed_run(recorded, epochs):
    log = [{"epoch": epoch, "step": 100 * n, "eval_loss": 1 / n} for n, epoch in enumerate(recorded, start=1)]
    assert replayed(json.dumps({"log_history": log}))["epoch"] == epochs


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_every_layout_of_a_frames_json(orient):
    frame = pd.DataFrame({"loss": [1 / n for n in range(1, 13)], "val_loss": [*range(11, 0, -1), None]})
    assert replayed(frame.to_json(orient=orient)) == replayed(frame.round(10).to_csv(index=False))


def test_current_steps_is_the_step():
    assert hl.replay([], [{"current_steps": 10 * n, "eval_loss": 1 / n} for n in (1, 2)])["step"] == [10, 20]


@pytest.mark.parametrize(
    ("text", "cause"),
    [('[{"loss": 1},\n]', "Remove the comma"), ('{"loss": 1}\n' + '{"a":' * 99_999, "line 2 is nested far too deeply")],
    ids=["trailing comma", "deep line"],
)
def test_the_refusal_of_bad_json_names_its_cause(text, cause, tmp_path):
    (tmp_path / "log.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        hl.replay([], tmp_path / "log.json")
