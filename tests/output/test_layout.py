"""What each path under `{checkpoints}` is taken for."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodestage.output.catalog import holds
from nodestage.output.layout import Kind, Layout

CHECKPOINTS = {  # each path, with the checkpoint that it belongs to in brackets
    "REGULAR": """
        [step-100]/shard-3 [checkpoint-500]/config.json [checkpoint-500]/eval_results.json
        [results/checkpoint-5]/trainer_state.json [run/epoch-3.pt] [run/last.pt] [last]/model
        [checkpoints/checkpoint_2]/optimizer.bin [global_step10]/mp_rank_00_model_states.pt
        [iter_0000100]/mp_rank_00/x.pt [100]/state/last_layer/0 [step-30.txt]
        [lightning_logs/version_0/checkpoints/epoch=1-step=20.ckpt] [step-1]/.metadata
        [2026-01-01/last.pth.tar] [runs/a/weights/last.pt]
        [latest.pt] [temp_0.07/last.pt] [next_token_prediction_step100.pt] [step-1]/table.csv
    """,
    "EXTRA": "[best.pt] [model.pt] [model.h5] [run/model_best.pth.tar] [c-1] [final]/x [o]/a/b "
    "[state.json] [ckpt]/.zarray [params.pkl] [params_100.pkl] [noise_pred.pt] [state.yaml]",
    "TEXT": "[latest] [notes.txt] [latest_checkpointed_iteration.txt] [model.txt] "
    "[progress.txt] [val_epoch3.json] [split.npy]",
}
OTHERS = {
    Kind.LOG: "train.log step-1/train.log log.txt runs/x/events.out.tfevents.1.h wandb/r/model.pt "
    "stdout log.txt.rank1",
    Kind.RESULT: """predictions.json results.txt all_results.json run/summary.csv samples/1.npy
        step-5.png eval/step-5/out.json preds.pt metrics.jsonl""",
    Kind.CONFIG: "config.json tokenizer.json run/args.yaml zero_to_fp32.py README.md",
    Kind.TEMPORARY: ".x x.pt.tmp tmp-x/a x.part run/tmp.pth.tar latest.tmp.12 run/.tmpAb3",
}


@pytest.mark.parametrize(
    ("priority", "marked"),
    [(key, each) for key, text in CHECKPOINTS.items() for each in text.split()],
)
def test_a_checkpoint_s_file_is_placed_in_it(priority, marked):
    name, rest = marked[1:].split("]")
    place = Layout().place(name + rest)
    assert (place.kind, place.name, place.priority.name) == (Kind.CHECKPOINT, name, priority)


@pytest.mark.parametrize(("kind", "path"), [(k, p) for k, v in OTHERS.items() for p in v.split()])
def test_other_files_are_no_checkpoints(kind, path):
    assert Layout().place(path).kind is kind


def test_weights_are_a_checkpoint_even_in_a_folder_of_logs():
    assert Layout().place("logs/checkpoint.pt").kind is Kind.CHECKPOINT


@pytest.mark.parametrize("folder", ["tmp-checkpoint-5", "checkpoint-5.tmp", ".checkpoint-5"])
def test_a_temporary_folder_counts_under_the_name_that_it_will_have(folder):
    assert Layout().place(f"{folder}/a").path == "checkpoint-5/a"


@pytest.mark.parametrize("pattern", ["a/*/x_*", "**/x_*", "a/**/x_?"])
def test_a_pattern_names_checkpoints_at_any_depth_and_no_others_are_resumed_from(pattern):
    layout = Layout(pattern)
    assert layout.place("a/b/x_1/results.csv").name == layout.resume_name("a/b/x_1") == "a/b/x_1"
    assert not layout.place("step-1/model.pt").priority


WORDS = [
    "step",
    "last",
    "tmp",
    "rank",
    "log",
    "best",
    "pt",
    "txt",
    "1",
    "20",
    ".",
    "-",
    "_",
    "é",
    "[",
]
PARTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=4).map("".join)


@given(st.lists(PARTS.filter(lambda part: part.strip(".")), min_size=1, max_size=4).map("/".join))
def test_any_checkpoint_s_file_lies_within_its_name(path):
    place = Layout().place(path)
    assert place.kind is not Kind.CHECKPOINT or holds(place.name, place.path)
    assert all(part.strip(".") for part in place.path.split("/"))
