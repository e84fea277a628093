"""Which saves are committed, trusted and restored, under a fake clock."""

import json

import pytest

from nodestage.node.checkpoints.evidence import RanksState
from nodestage.output.catalog import plan_restore
from nodestage.protocol.codec import encode
from support.records import commit_of
from support.simulated import SimulatedJob

FOUR = "a:1,b:1,c:1,d:1"


def shards(job, step, nodes="abcd", folder=None):
    for node in nodes:
        job.write(node, f"{folder or f'step-{step}'}/shard-{'abcd'.index(node)}", step)


def said(job, text):
    return [warning for warning in job.warnings if text in warning]


@pytest.mark.parametrize("late_s", [10, 40, None])
@pytest.mark.parametrize("whole_before", [1, 2])
def test_a_late_or_hung_node_never_costs_the_last_whole_checkpoint(late_s, whole_before):
    job = SimulatedJob(FOUR, keep=1)
    for step in range(1, whole_before + 1):
        shards(job, step), job.run()
    shards(job, 3, "abc"), job.run(late_s or 100)
    assert [name for name, _ in job.stored] == [f"step-{whole_before}"]
    if late_s:
        shards(job, 3, "d"), job.run()
    assert bool(said(job, "lacks the files of 1 of 4 nodes")) == (late_s != 10)
    step = 3 if late_s else whole_before
    assert job.crash() == {f"step-{step}/shard-{n}": str(step) for n in range(4)}


def test_nodes_that_go_on_saving_without_a_hung_one_prune_nothing():
    job = SimulatedJob(FOUR, keep=1)
    for step in range(1, 9):
        shards(job, step, "abcd" if step < 3 else "abc"), job.run()
    assert job.stored == [("step-2", "whole")] and said(job, "step-3 is not kept so far")


def test_a_torn_first_save_is_given_up_when_the_script_raises_on_it():
    job = SimulatedJob(FOUR, keep=1)
    shards(job, 1, "abc"), job.run()
    assert len(job.crash()) == 3 and job.stored == [("step-1", "provisional")]
    assert job.raise_at_once() == {} and said(job, "starts again from the beginning")
    for step in (1, 2, 3):
        shards(job, step), job.run()
    assert job.stored == [("step-1", "rejected"), ("step-3", "whole")]


def test_a_script_that_fails_without_the_checkpoint_too_gets_it_back_for_good():
    job = SimulatedJob()
    job.write("a", "step-1.pt"), job.run(), job.crash()
    assert job.raise_at_once("ImportError") == {}
    assert list(job.raise_at_once("ImportError")) == ["step-1.pt"]
    assert list(job.raise_at_once("ImportError")) == ["step-1.pt"]


def test_a_whole_checkpoint_is_not_blamed():
    job = SimulatedJob()
    for step in (1, 2):
        job.write("a", f"step-{step}.pt"), job.run()
    job.crash()
    assert list(job.raise_at_once()) == ["step-2.pt"]


def test_a_late_part_of_the_first_save_joins_its_commit_and_nothing_is_stored_twice():
    job = SimulatedJob(FOUR)
    shards(job, 1, "abc"), job.run(), shards(job, 1, "d"), job.run()
    assert job.stored == [("step-1", "provisional")] and len(job.output.uploads) == 4
    shards(job, 2), job.run()
    assert job.stored == [("step-1", "whole"), ("step-2", "whole")]


@pytest.mark.parametrize(
    "paths",
    [
        ("last/model", "last/optimizer"),
        ("model.pt", "optim.pt"),
        ("last.pt", "optimizer.pt"),
        ("model/a", "optimizer/a"),
        ("model.pt", "iter.txt"),
        ("run/last.pt", "run/optim.pt"),
    ],
)
@pytest.mark.parametrize("resumed_between", [False, True])
@pytest.mark.parametrize("between_saves_s", [1, 5])
def test_files_overwritten_in_place_are_never_mixed(paths, resumed_between, between_saves_s):
    job = SimulatedJob(keep=1)
    for step in (1, 2, 3):
        job.write("a", paths[0], step), job.run(40)
        job.write("a", paths[1], step), job.run(between_saves_s if step < 3 else 5)
    if resumed_between:
        job.crash()
    job.write("a", paths[0], 4), job.run(100)
    assert job.crash() == dict.fromkeys(paths, "3")


def test_a_node_that_is_a_whole_save_behind_in_place_is_not_taken_for_level():
    job = SimulatedJob("a:1,b:1", keep=1)
    for step in (1, 2):
        shards(job, step, "ab", "last"), job.run()
    for step, node in ((3, "a"), (4, "a"), (5, "a"), (3, "b"), (4, "b")):
        shards(job, step, node, "last"), job.run()
    assert set(job.folder_of(plan_restore(job.commits.known)).values()) == {"2"}
    shards(job, 5, "b", "last"), job.run()
    assert set(job.crash().values()) == {"5"}


def test_a_file_that_an_exception_cut_short_is_not_preferred():
    job = SimulatedJob(keep=1)
    for step, size in ((1, 10_000), (2, 10_000), (3, 3_000)):
        job.write("a", f"step-{step}.pt", size=size), job.run(20)
    assert list(job.crash()) == ["step-2.pt"]


@pytest.mark.parametrize(
    ("shard", "pointer", "text"),
    [
        ("global_step{}/zero_pp_rank_{}_mp_rank_00_optim_states.pt", "latest", "global_step{}"),
        ("iter_{:07d}/mp_rank_0{}/model_optim_rng.pt", "latest_checkpointed_iteration.txt", "{}"),
    ],
)
def test_a_framework_s_pointer_confirms_its_checkpoint_and_comes_back_with_it(shard, pointer, text):
    job = SimulatedJob("a:1,b:1")
    for step in (100, 200):
        for rank, node in enumerate("ab"):
            job.write(node, shard.format(step, rank), step)
        job.run(20)
        assert len(job.stored) == step // 100 - 1
        if step == 100:
            job.write("a", pointer, text.format(step)), job.run(2)
            assert [trust for _, trust in job.stored] == ["whole"]
    folder = job.crash()
    assert folder == {pointer: text.format(100)} | {shard.format(100, n): "100" for n in (0, 1)}
    assert job.resume == shard.format(100, 0).partition("/")[0]


def test_a_marker_that_appears_in_one_step_counts_even_if_the_ranks_are_killed_at_once():
    job = SimulatedJob("a:1,b:1")
    job.write("a", "step-1/__0_0.distcp"), job.write("b", "step-1/__1_0.distcp"), job.run(20)
    assert job.stored == []
    job.write("a", "step-1/.metadata")
    assert len(job.crash()) == 3 and job.stored == [("step-1", "whole")]


def hugging_face(job, step, best, late=False):
    folder = f"checkpoint-{step}"
    for name in ("config.json", "model.safetensors", "training_args.bin", "rng_state_0.pth"):
        job.write("a", f"{folder}/{name}", step)
    job.write("a", f"{folder}/trainer_state.json", f"best checkpoint-{best}")
    if late:
        job.run(20)
        assert folder not in dict(job.stored)
    job.write("b", f"{folder}/rng_state_1.pth", step), job.run(3)


def test_hugging_face_keeps_its_best_checkpoint_and_its_export_is_one_folder():
    job = SimulatedJob("a:1,b:1", keep=1)
    for step in (10, 20, 30, 40):
        hugging_face(job, step, best=min(step, 20), late=step < 30)
    for _ in range(2):  # after SIGTERM it exports its model too
        for name in ("config.json", "model.safetensors", "training_args.bin", "trainer_state.json"):
            job.write("a", name, "final")
        job.run()
        tops = {path.partition("/")[0] for path in job.crash() if "/" in path}
        assert (tops, job.resume) == ({"checkpoint-20", "checkpoint-40"}, "checkpoint-40")
    job.write("a", "model.safetensors", "final"), job.write("a", "config.json", "final")
    last = job.finish()
    assert last.name == "model.safetensors" and "config.json" in job.output.files_of(last)
    assert "model.safetensors" in job.nodes["a"].kept


def test_a_best_checkpoint_is_stored_even_if_a_slow_output_had_it_skipped():
    job = SimulatedJob("a:1,b:1", keep=1)
    job.output_down_until = 15
    for step in (10, 20, 30, 40):
        hugging_face(job, step, best=min(step, 20))
    job.run(20)
    assert [name for name, _ in job.stored] == ["checkpoint-20", "checkpoint-40"]


@pytest.mark.parametrize(
    "path",
    ["config.json", "predictions.json", "results.txt", "wandb/run-1/files/x.pt", "notes.txt"],
)
def test_what_is_written_last_beside_a_checkpoint_is_not_resumed_from(path):
    job = SimulatedJob()
    job.write("a", "model.pt"), job.run(), job.write("a", path), job.run(), job.crash()
    assert job.resume == "model.pt" == job.finish().name


@pytest.mark.parametrize("name", ["progress.json", "state.json", "model.txt", "checkpoint", "x"])
def test_a_script_s_only_file_is_resumed_from_whatever_its_name(name):
    job = SimulatedJob()
    job.write("a", "config.json")
    for step in (1, 2):
        job.write("a", name, step), job.run()
    assert job.crash()[name] == "2" and job.resume == name


@pytest.mark.parametrize("names", ["last.pt", "step-{}.pt"])
def test_saves_that_come_faster_than_they_settle_are_committed(names):
    job = SimulatedJob(keep=1)
    for step in range(10):
        job.write("a", names.format(step), step)
        if "{}" in names:
            job.delete("a", names.format(step - 1))
        job.run(1.5)
    assert list(job.crash().values()) == ["9"] and not said(job, "not kept")


def test_what_is_never_still_for_a_moment_is_warned_of():
    job = SimulatedJob()
    for step in range(20):
        job.write("a", "last.pt", step), job.run(0.25)
    assert job.stored == [] and said(job, "last.pt is not kept")
    assert job.uploads.tracker.not_whole(for_long=True)


def test_a_file_that_stays_open_is_warned_of():
    job = SimulatedJob()
    job.write("a", "state.db", is_open=True), job.run(31)
    assert said(job, "keeps one of its files open") and job.uploads.tracker.not_whole(for_long=True)


@pytest.mark.parametrize("name", ["run/epoch-{}.pt", "checkpoints/checkpoint_{}/model.bin"])
def test_checkpoints_within_a_folder_are_each_stored_once(name):
    job = SimulatedJob(keep=2)
    for step in range(20):
        job.write("a", name.format(step), step), job.run()
    assert job.output.uploads == [name.format(step) for step in range(20)]
    assert job.crash() == {name.format(19): "19"} and len(job.stored) == 2
    assert job.resume == name.partition("/")[0]


@pytest.mark.parametrize("run", ["run", "exp1"])
def test_a_growing_folder_of_unknown_names_works_and_is_warned_of(run):
    job = SimulatedJob(keep=1)
    for step in (10, 20, 30, 40):
        job.write("a", f"{run}/net-{step}.pt", step), job.delete("a", f"{run}/net-{step - 20}.pt")
        job.run()
    assert set(job.crash().values()) == {"30", "40"} and len(job.stored) == 1
    assert len(said(job, "train.checkpoint_pattern")) == 1


def test_timm_s_last_and_best_come_back_and_an_unchanged_best_is_stored_once():
    job = SimulatedJob(keep=1, pattern="*/last.pth.tar")
    for epoch in range(4):
        job.write("a", "20260101-resnet18/tmp.pth.tar", epoch), job.run(3)
        job.rename("a", "20260101-resnet18/tmp.pth.tar", "20260101-resnet18/last.pth.tar")
        job.write("a", f"20260101-resnet18/checkpoint-{epoch}.pth.tar", epoch)
        if epoch < 2:
            job.write("a", "20260101-resnet18/model_best.pth.tar", epoch)
        job.run()
    folder = {path.partition("/")[2]: text for path, text in job.crash().items()}
    assert folder == {"last.pth.tar": "3", "checkpoint-3.pth.tar": "3", "model_best.pth.tar": "1"}
    assert job.resume == "20260101-resnet18/last.pth.tar"
    assert sum("best" in path for path in job.output.uploads) == 2


def test_a_folder_that_one_node_renames_is_whole_with_the_other_nodes_files():
    job = SimulatedJob("a:1,b:1")
    job.write("a", "5.orbax-checkpoint-tmp/_CHECKPOINT_METADATA")
    job.write("ab", "5.orbax-checkpoint-tmp/state/ocdbt.process_{node}/d"), job.run(20)
    assert job.stored == []
    job.rename("a", "5.orbax-checkpoint-tmp", "5"), job.run()
    assert job.stored == [("5", "whole")] and "5/state/ocdbt.process_b/d" in job.crash()


def test_a_link_comes_back_and_never_names_a_checkpoint_that_does_not():
    job = SimulatedJob(pattern="logs/*/checkpoints/*.ckpt")
    folder = "logs/version_0/checkpoints"
    for step in (1, 2, 3):
        job.write("a", f"{folder}/epoch=0-step={step}.ckpt", step)
        job.write("a", f"{folder}/last.ckpt", f"epoch=0-step={step}.ckpt", is_link=True)
        job.run(5 if step < 3 else 0.5)
    name = "epoch=0-step=2.ckpt"
    assert job.crash() == {f"{folder}/{name}": "2", f"{folder}/last.ckpt": name}
    assert job.resume == f"{folder}/{name}"


def test_a_pattern_that_matches_nothing_is_warned_of_at_the_first_save():
    job = SimulatedJob(pattern="ckpt/*.pt")
    job.write("a", "step-1.pt"), job.run()
    assert said(job, "does not match `train.checkpoint_pattern`")


@pytest.mark.parametrize("marker", ["step-{}/DONE", "DONE"])
def test_the_job_s_marker_alone_decides(marker):
    job = SimulatedJob("a:1,b:1", marker="DONE")
    shards(job, 1, "ab"), job.run(100)
    assert job.stored == []
    job.write("a", marker.format(1)), job.run(2)
    shards(job, 2, "a"), job.write("a", marker.format(2)), job.run(2)
    shards(job, 3, "ab")
    job.finish()
    assert job.stored == [("step-1", "whole"), ("step-2", "whole")]
    assert said(job, "step-3 is kept in `output/files`") and job.nodes["b"].kept


def test_what_one_node_deletes_goes_from_the_others_once_a_newer_checkpoint_is_whole():
    job = SimulatedJob("a:1,b:1")
    shards(job, 1, "ab"), job.write("a", "warmup.pt"), job.run()
    job.delete("a", "step-1"), job.delete("a", "warmup.pt"), job.run()
    assert list(job.nodes["b"].files) == ["step-1/shard-1"]
    shards(job, 2, "ab"), job.run()
    assert list(job.nodes["b"].files) == ["step-2/shard-1"]
    for _ in range(2):
        assert list(job.crash()) == ["step-2/shard-0", "step-2/shard-1"]


def test_room_is_made_from_uploaded_checkpoints_that_nothing_names():
    job = SimulatedJob("a:1,b:1")
    for step in (10, 20, 30, 40):
        hugging_face(job, step, best=min(step, 20))
    job.uploads.tracker.tidier.free_uploaded(), job.run()
    assert list(job.nodes["b"].files) == [f"checkpoint-{n}/rng_state_1.pth" for n in (20, 40)]


def test_files_of_one_step_or_of_each_rank_are_one_checkpoint():
    job = SimulatedJob("a:1,b:1", keep=1)
    for step in (10, 20, 30):
        job.write("a", f"model-{step}.pt"), job.run(3)
        job.write("a", f"optim-{step}-rank0.pt"), job.write("b", f"optim-{step}-rank1.pt")
        job.run()
    assert set(job.crash()) == {"model-30.pt", "optim-30-rank0.pt", "optim-30-rank1.pt"}
    assert job.resume == "model-30.pt" and len(job.stored) == 1


def test_numbers_that_may_be_ranks_all_come_back_with_a_warning():
    job = SimulatedJob("a:1,b:1", keep=1)
    for step in (1, 2, 3):
        job.write("a", "net_0.pt", step), job.write("b", "net_1.pt", step), job.run()
    assert job.crash() == {"net_0.pt": "3", "net_1.pt": "3"} and said(job, "two ranks' parts")


@pytest.mark.parametrize(("files", "kept"), [("ab", "step-3"), ("a", "step-2")])
def test_a_save_after_sigterm_counts_unless_it_falls_short(files, kept):
    job = SimulatedJob("a:1,b:1", keep=1)
    for step in (1, 2):
        shards(job, step, "ab"), job.run()
    job.signalled = True
    shards(job, 3, files), job.end(RanksState.STOPPED)
    assert job.stored == [(kept, "whole")]


def test_on_other_nodes_than_before_a_smaller_save_is_not_held_back():
    job = SimulatedJob(FOUR, keep=1)
    for step in (1, 2):
        shards(job, step), job.run()
    job.end(RanksState.CRASHED), job.start("a:1,b:1")
    for step in (3, 4):
        shards(job, step, "ab"), job.run()
    assert job.stored == [("step-4", "whole")]


def test_a_file_that_changes_after_the_last_look_is_given_up():
    job = SimulatedJob()
    job.write("a", "step-1.pt")
    job.ranks = RanksState.FINISHED
    job.tick(), job.write("a", "step-1.pt")
    assert job.finish() is None and said(job, "it changed after the ranks ended")


@pytest.mark.parametrize(("once", "by"), [("run/env.pkl", "ab"), ("run/frozen.bin", "a")])
def test_files_that_are_written_only_at_the_start_are_not_awaited_for_ever(once, by):
    job = SimulatedJob("a:1,b:1")
    job.write(by, once)
    for step in range(1, 5):
        job.write("a", "run/model.pt", step), job.run()
    assert job.crash() == {once: "", "run/model.pt": "4"}


def test_a_script_may_come_to_save_in_fewer_pieces():
    job = SimulatedJob(keep=1)
    for step, pieces in enumerate((3, 3, 2, 2, 2), 1):
        for piece in range(pieces):
            job.write("a", f"step-{step}/model-{piece}-of-{pieces}.bin")
        job.run()
    assert job.stored == [("step-5", "whole")]


@pytest.mark.parametrize("failed_saves", [1, 5])
def test_saves_that_failed_on_a_full_disk_prune_nothing_though_the_script_goes_on(failed_saves):
    job = SimulatedJob(keep=1)
    for step in range(1, 3 + failed_saves):
        job.write("a", f"step-{step}/model.pt", size=10_000 if step < 3 else 100), job.run()
    job.write("a", "step-9/model.pt", is_open=True), job.run()
    assert list(job.crash()) == ["step-2/model.pt"]


@pytest.mark.parametrize(
    "name", ["run/fold{rank}/last.pt", "rank{rank}/last.pt", "c_{step}_{rank}.pt"]
)
def test_checkpoints_side_by_side_do_not_prune_each_other(name):
    job = SimulatedJob("a:1,b:1", keep=1)
    for step in (10, 20, 30):
        for rank, node in enumerate("ab"):
            job.write(node, name.format(step=step, rank=rank), step)
        job.run()
    assert job.crash() == {name.format(step=30, rank=rank): "30" for rank in (0, 1)}


@pytest.mark.parametrize("restless", ["curve.npy", "buffer.pt"])
def test_a_file_that_is_never_still_does_not_hold_back_the_checkpoint_beside_it(restless):
    job = SimulatedJob()
    for step in (1, 2, 3):
        job.write("a", "ckpt.pt", step)
        for count in range(30):
            job.write("a", restless, count), job.run(0.25)
    assert job.crash()["ckpt.pt"] == "3" and job.resume == "ckpt.pt"


@pytest.mark.parametrize("name", ["step-3/model.pt", "interrupted.pt"])
def test_a_lighter_save_on_sigterm_is_resumed_from_and_prunes_nothing_of_its_series(name):
    job = SimulatedJob(keep=1)
    for step in (1, 2):
        job.write("a", f"step-{step}/model.pt"), job.write("a", f"step-{step}/notes"), job.run()
    job.signalled = True
    job.write("a", name), job.end(RanksState.STOPPED), job.start()
    assert job.resume == name.partition("/")[0] and job.stored[0] == ("step-2", "whole")


@pytest.mark.parametrize(
    ("written", "resumed"),
    [
        ("checkpoint.bak checkpoint.pt", "checkpoint.pt"),
        ("ema_{}.pt state_{}.pt optimizer_{}.pt", "state_2.pt"),
        ("epoch{}.pt acts_epoch{}.npy", "epoch2.pt"),
        ("best.pt val_epoch{}.json", "best.pt"),
    ],
)
def test_resume_names_the_last_written_of_the_files_that_may_be_the_checkpoint(written, resumed):
    job = SimulatedJob()
    for step in (1, 2):
        for name in written.split():
            job.write("a", name.format(step)), job.run(0.25)
        job.run()
    job.crash()
    assert job.resume == resumed


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["best.pt"], "best.pt"),
        (["params.pkl"], "params.pkl"),
        (["run/epoch-0.pt", "run/epoch-1.pt"], "run/epoch-{}.pt"),
    ],
)
def test_a_released_job_s_checkpoint_is_resumed_from_and_then_gives_way(old, new):
    job = SimulatedJob(keep=1)
    record = encode(commit_of(1, *old))
    job.output.put("checkpoints/0001-000001.json", json.dumps({**record, "version": 1}))
    for path in old:
        job.output.put(f"checkpoints/0001-000001/{path}", "old")
    assert job.start() == dict.fromkeys(old, "old")
    for step in (2, 3, 4):
        job.write("a", new.format(step), step), job.run()
    assert job.crash() == {new.format(4): "4"} and len(job.stored) == 1


def test_a_restored_checkpoint_may_name_one_that_was_never_stored():
    job = SimulatedJob()
    job.write("a", "step-2/a", is_open=True), job.write("a", "step-3/a.json", "step-2"), job.run()
    job.crash()
    job.write("a", "step-3/more.json"), job.run()
    assert set(job.crash()) == {"step-3/a.json", "step-3/more.json"}


def test_a_frozen_node_s_silence_is_no_evidence():
    job = SimulatedJob("a:1,b:1")
    job.nodes["b"].frozen_until = 20
    shards(job, 1, "ab"), job.run(19)
    assert job.stored == []
    job.run(10)
    assert len(job.crash()) == 2


def test_a_cancel_waits_for_a_save_but_not_for_logs_or_the_saves_after_it():
    job = SimulatedJob()
    job.write("a", "lightning_logs/version_0/events.out.tfevents.1", is_open=True)
    job.write("a", "step-30.txt", is_open=True), job.run(1)
    tracker, asked_at = job.uploads.tracker, job.now
    assert tracker.being_saved(asked_at) == ["step-30.txt"]
    job.write("a", "step-30.txt"), job.run(1), job.write("a", "step-31.txt"), job.run(1)
    assert tracker.being_saved(asked_at) == ["step-31.txt"]  # it may be from before the cancel
    job.write("a", "step-32.txt", is_open=True), job.run(2)
    assert tracker.being_saved(asked_at) == []


@pytest.mark.parametrize("left_on", "ab")
def test_a_cancel_does_not_wait_for_the_rest_of_a_save_that_the_script_has_deleted(left_on):
    job = SimulatedJob("a:1,b:1")
    shards(job, 1, "ab"), job.run()
    shards(job, 2, left_on)  # the other node wrote its part and deleted it between two scans
    shards(job, 3, "ab"), job.run()
    assert job.uploads.tracker.being_saved(job.now) == []
    shards(job, 4, left_on), job.run()
    assert job.uploads.tracker.being_saved(job.now) == ["step-4"]


def test_a_resume_reads_as_many_records_after_300_checkpoints_as_after_50():
    job, reads = SimulatedJob(), []
    job.write("a", "best.pt", "best")
    for step in range(1, 301):
        job.write("a", f"step-{step}.pt", step), job.run(4 if step in (50, 300) else 2)
        if step in (50, 300):
            job.run(), job.end(RanksState.CRASHED)
            before = job.output.reads
            assert job.start() == {"best.pt": "best", f"step-{step}.pt": str(step)}
            reads.append(job.output.reads - before)
    assert reads[0] == reads[1] < 12 and len(job.stored) == 301


def test_when_output_is_behind_the_newest_goes_first_and_the_rest_follow():
    job = SimulatedJob()
    job.output_down_until = 60
    for step in range(1, 8):
        job.write("a", f"c-{step}"), job.run()
    job.delete("a", "c-3"), job.run(20)
    assert len(job.uploads.queue.pending) == 3 and said(job, "`output` is behind")
    job.run(30)
    assert job.output.uploads[:2] == ["c-1", "c-7"] and len(job.output.uploads) == 6


def test_no_record_is_revised_of_a_carried_checkpoint_that_a_lost_node_strands():
    job = SimulatedJob("a:1,b:1")
    job.output_down_until = 1000
    job.write("ab", "step-1/shard-{node}")
    job.run()
    job.start(carried=job.end(RanksState.CRASHED, in_place=True))
    job.write("ab", "step-2/shard-{node}", is_open=True)
    job.run()
    assert [each.draft.revision for each in job.uploads.queue.pending] == [0, 1]
    job.end(RanksState.CRASHED, lost="b")
    assert job.stored == []


def test_the_newest_replicated_checkpoint_stays_while_newer_ones_are_copied():
    job = SimulatedJob("a:1,b:1", extra_copies=1, upload_every_s=1000)
    for step in range(1, 7):
        job.copies_replicas = step < 3
        job.write("ab", f"step-{step}/shard-{{node}}")
        job.run()
    on_nodes = job.uploads.queue.on_nodes(job.states.snapshots)
    assert [(each.name, each.copies) for each in on_nodes] == [
        ("step-2", 2),
        ("step-3", 1),
        ("step-6", 1),
    ]
    assert job.finish().name == "step-6" and job.stored == [("step-6", "whole")]
