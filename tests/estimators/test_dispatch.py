"""Sharing out time and memory, and what changes with the device and the rows."""

from dataclasses import replace

import joblib
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import corral
from corral.core.trees import map_tensors
from corral.data.schema import Schema
from corral.estimators.labels import read_amounts, read_classes
from corral.estimators.preparation import Answers, Rows, prepare
from corral.training.budget import Budget
from corral.tuning.tables import dispatch
from corral.tuning.tables.candidates import start_loop
from corral.tuning.tables.ensemble import build_network
from corral.tuning.tables.portfolio import PLANS, candidates_for, plan_for
from tests.estimators.tables import mixed_table

CPU, META = torch.device("cpu"), torch.device("meta")


def problem_of(rows=300, members=2):
    X, y = mixed_table(rows)
    X["shop"] = [f"shop {index % 90}" for index in range(rows)]
    schema = Schema.infer(X)
    y = X["tiny"] + y
    labelled = Rows(
        schema.apply(X), Answers([read_amounts(y), read_classes(y.round().clip(-1, 1))], np.ones(rows))
    )
    return prepare(labelled, None, schema.cardinalities, members, 0, CPU)[1]


def test_each_worker_ends_with_the_time():
    assert dispatch.planned_ends([6, 3, 1], 2) == [1, 0.75, 1]
    assert dispatch.planned_ends([6, 3, 1], 1) == [0.6, 0.9, 1]
    assert dispatch.planned_ends([6, 3, 1], 8) == [1, 1, 1]


def test_a_fit_in_other_processes_equals_one_on_threads():
    X, y = mixed_table(100)
    model = corral.CorralRegressor("fast", random_state=0, n_jobs=2)
    on_threads = model.fit(X, y).predict(X)
    with joblib.parallel_config(backend="loky"):
        np.testing.assert_allclose(model.fit(X, y).predict(X), on_threads, atol=1e-6)


def test_the_count_of_weights_is_the_networks():
    problem = problem_of()
    for candidate in candidates_for(problem, PLANS["default"]):
        network = build_network(problem.tasks, problem.layout, candidate.architecture, [0])
        counted = [w for name, w in network.named_parameters() if w.ndim > 2 and "waves" not in name]
        assert candidate.weights(problem) == sum(w.numel() for w in counted)


def test_many_rows_get_fewer_members_that_hold_out_less():
    assert [plan_for("default", rows, CPU).members for rows in (500, 50_000, 200_000, 2_000_000)] == [
        6,
        6,
        3,
        1,
    ]
    splits = problem_of(60_000).splits
    assert [(len(each.train), len(each.held)) for each in splits] == [(50_000, 10_000)] * 2
    assert not np.intersect1d(splits[0].held, splits[1].held).size


def test_an_accelerator_gets_more_and_wider_networks():
    problem = problem_of()
    on_cpu, on_gpu = (
        candidates_for(problem, plan_for("default", 300, d)) for d in (CPU, torch.device("cuda"))
    )
    assert len(on_gpu) > len(on_cpu)
    assert on_gpu[0].architecture.width > on_cpu[0].architecture.width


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
    problem = problem_of()
    problem = replace(problem, inputs=map_tensors(lambda values: values.to(META), problem.inputs))
    problem = replace(problem, unlabelled=problem.inputs)
    for group in dispatch._populations(candidates_for(problem, plan_for("default", 300, META)), META):
        loop = start_loop(problem, group, range(len(group) * len(problem.splits)))
        loop.advance(stop=lambda loop=loop: loop.step == 1)
        with HostCopies() as copies:
            loop.advance(stop=lambda loop=loop: loop.step == 4)
        assert not copies.blocking
        assert all(weight.grad.is_meta for weight in loop.objective.model.parameters())


@pytest.fixture
def room_for(monkeypatch):
    """Runs populations as an accelerator would, with memory for only so many rows a step."""

    def limit(rows):
        def start(problem, group, seeds, seconds):
            if len(seeds) * group[0].batch_size > rows:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return start_loop(problem, group, seeds, seconds)

        monkeypatch.setattr(dispatch, "start_loop", start)

    together = dispatch._populations
    monkeypatch.setattr(dispatch, "_populations", lambda candidates, _: together(candidates, META))
    return limit


def test_running_out_of_memory_shrinks_the_group_and_then_the_batch(room_for):
    problem = problem_of(400)
    candidates = [
        replace(each, steps=10) for each in candidates_for(problem, plan_for("fast", 400, META))[:2]
    ]

    def last_snapshots(rows):
        room_for(rows)
        return [own[-1] for own in dispatch.train_candidates(problem, candidates, 0, Budget(), 1)]

    for whole, halved in zip(last_snapshots(160), last_snapshots(80), strict=True):
        torch.testing.assert_close(halved.opinions, whole.opinions, atol=0.02, rtol=0)
    assert [snapshot.step for snapshot in last_snapshots(40)] == [20, 20]
    with pytest.raises(corral.CorralError, match="ran out of memory"):
        last_snapshots(10)
