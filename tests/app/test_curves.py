"""Training's curves reach MLflow while it runs."""

from bodhi_exp.pruning.checkpoint import Checkpoint
from bodhi_exp.training.checkpoints import Checkpoints
from tests.app.processes import wait_for
from tests.training.small import on_disk


def curve(store, name):
    (run,) = store.search("")
    return run.info.status, [point.step for point in store.client.get_metric_history(run.info.run_id, name)]


def test_a_round_of_fine_tuning_is_logged_before_the_next_ends(bodhi, tmp_path_factory, monkeypatch):
    store, save, seen = bodhi.store, Checkpoints.save, []

    def save_and_look(self, number, *arguments):
        save(self, number, *arguments)
        if number == 1:
            wait_for(lambda: curve(store, "round/loss")[1])
            seen.append(curve(store, "round/loss"))

    monkeypatch.setattr(Checkpoints, "save", save_and_look)
    options = ["schedule.rounds=2", "schedule.steps=1", "task.round_questions=0", "task.test_loss=false"]
    assert bodhi("task=finetune", *on_disk(tmp_path_factory), *options).status == 0
    assert seen == [("RUNNING", [0])] and curve(store, "round/loss") == ("FINISHED", [0, 1])


def test_a_pruner_that_fails_at_the_end_has_logged_every_epoch(
    bodhi, tmp_path_factory, pruner_options, monkeypatch
):
    monkeypatch.setattr(Checkpoint, "save", lambda *_: 1 / 0)
    options = [*pruner_options("task"), "task.epochs=3", "task.oracle_questions=2"]
    assert bodhi("task=train_dtp", *on_disk(tmp_path_factory, 24), *options).status == 3
    assert curve(bodhi.store, "series/mask_loss") == ("FAILED", [0, 1, 2])
    assert len(curve(bodhi.store, "series/head_loss")[1]) > 1
