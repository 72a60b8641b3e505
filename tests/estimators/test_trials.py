"""A table's trials: sharing out time and memory, resuming, and what changes with the device and the rows."""

from dataclasses import replace

import joblib
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import corral
from corral.core.trees import map_tensors
from corral.data.encoding import Encoder
from corral.data.schema import Schema
from corral.ensembles.tables import candidates_of
from corral.estimators.labels import read_amounts, read_classes
from corral.estimators.preparation import Answers, Rows
from corral.estimators.table_training import splits_of, table_family
from corral.families.table import TableFamily
from corral.families.table_presets import PORTFOLIOS, configs_for, portfolio_for
from corral.models.heads import Classification, Regression
from corral.models.predictors import build_network
from corral.training.loop import Loop
from corral.trials.runner import TrialRunner, planned_ends
from corral.trials.types import Trial
from corral.validation.splits import RowStructure
from tests.estimators.tables import mixed_table

CPU, META = torch.device("cpu"), torch.device("meta")


def family_of(rows=300):
    X, y = mixed_table(rows)
    X["shop"] = [f"shop {index % 90}" for index in range(rows)]
    schema, y, ones = Schema.infer(X), X["tiny"] + y, np.ones(rows)
    amounts, classes = read_amounts(y), read_classes(y.round().clip(-1, 1))
    tasks = [Regression.fit(amounts.values, ones), Classification.fit(classes.values, ones, 3)]
    table = Rows(schema.apply(X), Answers([amounts, classes], ones))
    return table_family(Encoder.fit(table.features, schema.cardinalities), tasks, table, CPU)


def trials_of(configs, rows=300):
    splits = splits_of(RowStructure(np.arange(rows)), 2, 2, 0)
    pairs = [(config, split) for config in configs for split in splits]
    return [Trial(config, split, seed, keep_states="all") for seed, (config, split) in enumerate(pairs)]


def test_each_worker_ends_with_the_time():
    assert planned_ends([6, 3, 1], 2) == [1, 0.75, 1]
    assert planned_ends([6, 3, 1], 1) == [0.6, 0.9, 1]
    assert planned_ends([6, 3, 1], 8) == [1, 1, 1]


def test_a_fit_in_other_processes_equals_one_on_threads():
    X, y = mixed_table(100)
    model = corral.CorralRegressor("fast", random_state=0, n_jobs=2)
    on_threads = model.fit(X, y).predict(X)
    with joblib.parallel_config(backend="loky"):
        np.testing.assert_allclose(model.fit(X, y).predict(X), on_threads, atol=1e-6)


def test_a_killed_table_fit_resumes_to_the_same_model(tmp_path, monkeypatch):
    (X, y), steps, step = mixed_table(100), [], Loop._train_step
    model = corral.CorralRegressor("fast", random_state=0, n_jobs=1)
    monkeypatch.setattr(Loop, "_train_step", lambda *arguments: steps.append(step(*arguments)))
    whole = model.fit(X, y, checkpoint=tmp_path / "trials").predict(X)
    all_steps, lines = len(steps), (tmp_path / "trials").read_bytes().splitlines(keepends=True)
    (tmp_path / "trials").write_bytes(b"".join(lines[:-4]))  # all but the last recipe's four folds
    np.testing.assert_array_equal(model.fit(X, y, checkpoint=tmp_path / "trials").predict(X), whole)
    assert 0 < len(steps) - all_steps < 0.6 * all_steps


def test_the_count_of_weights_is_the_networks():
    family = family_of()
    for config in configs_for(family, PORTFOLIOS["default"], 300):
        network = build_network(family.tasks, family.layout, config.settings.architecture, [0])
        counted = [w for name, w in network.named_parameters() if w.ndim > 2 and "waves" not in name]
        assert family.count_weights(config.settings.architecture) == sum(w.numel() for w in counted)


def test_many_rows_or_classes_get_fewer_members_that_hold_out_less():
    members = [portfolio_for("default", rows, 2, CPU).members for rows in (500, 50_000, 200_000, 2_000_000)]
    assert members == [6, 6, 3, 1]
    assert portfolio_for("default", 30_000, 9000, CPU).members == 1
    splits = splits_of(RowStructure(np.arange(100_000)), 6, 2, 0)
    assert [(len(each.train), len(each.validation)) for each in splits] == [(90_000, 10_000)] * 2
    assert not np.intersect1d(splits[0].validation, splits[1].validation).size


def test_an_accelerator_gets_more_and_wider_networks():
    family, devices = family_of(), (CPU, torch.device("cuda"))
    on_cpu, on_gpu = (configs_for(family, portfolio_for("default", 300, 2, each), 300) for each in devices)
    assert len(on_gpu) > len(on_cpu)
    assert on_gpu[0].settings.architecture.width > on_cpu[0].settings.architecture.width


def test_a_trial_trains_alike_alone_and_beside_another():
    family = family_of()
    trials = trials_of(configs_for(family, replace(PORTFOLIOS["default"], variants=2), 300)[2:4])
    both, alone = family.start(trials), family.start(trials[2:])
    both.advance(0.05), alone.advance(0.05)
    for name, values in alone.objective.model.state_dict().items():
        torch.testing.assert_close(both.objective.model.state_dict()[name][2:], values, rtol=1e-3, atol=1e-4)


def test_a_configuration_that_diverges_is_dropped_without_touching_the_rest():
    family = replace(family_of(), stack_size=4)
    sound = replace(configs_for(family, PORTFOLIOS["fast"], 300)[0], steps=10)
    wild = replace(sound, settings=replace(sound.settings, muon_lr=1e30))
    expected, found = (TrialRunner(family).run(trials_of([sound, other])) for other in (sound, wild))
    assert candidates_of(found[:2])
    assert not candidates_of(found[2:])
    torch.testing.assert_close(found[0].snapshots[-1].state, expected[0].snapshots[-1].state, rtol=0, atol=0)


class HostCopies(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.blocking = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        moved = func is torch.ops.aten._to_copy.default and args[0].device != result.device
        if moved and not kwargs.get("non_blocking"):
            self.blocking.append(args[0].shape)
        return result


def test_a_step_neither_reads_from_the_device_nor_waits_for_it():
    """The meta device holds no values, so reading one fails where an accelerator would synchronise."""
    family = family_of()
    family = replace(family, inputs=map_tensors(lambda values: values.to(META), family.inputs))
    family = replace(family, unlabelled=family.inputs)
    for config in configs_for(family, portfolio_for("default", 300, 2, META), 300):
        loop = family.start(trials_of([config]))
        loop.advance(stop=lambda loop=loop: loop.step == 1)
        with HostCopies() as copies:
            loop.advance(stop=lambda loop=loop: loop.step == 4)
        assert not copies.blocking
        assert all(weight.grad.is_meta for weight in loop.objective.model.parameters())


def test_running_out_of_memory_shrinks_the_stack_and_then_the_batch(monkeypatch):
    family, start = replace(family_of(400), stack_size=4), TableFamily.start
    configs = configs_for(family, portfolio_for("fast", 400, 2, META), 200)[:2]

    def last_snapshots(room):
        def limited(self, trials, seconds):
            if len(trials) * trials[0].config.batch_size > room:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return start(self, trials, seconds)

        monkeypatch.setattr(TableFamily, "start", limited)
        trials = trials_of([replace(each, steps=10) for each in configs], 400)
        return [result.snapshots[-1] for result in TrialRunner(family).run(trials)]

    for whole, halved in zip(last_snapshots(160), last_snapshots(80), strict=True):
        torch.testing.assert_close(halved.validation.outputs, whole.validation.outputs, atol=0.02, rtol=0)
    assert [snapshot.step for snapshot in last_snapshots(20)] == [20] * 4
    with pytest.raises(corral.CorralError, match="ran out of memory"):
        last_snapshots(5)
