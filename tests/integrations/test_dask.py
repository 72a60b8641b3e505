"""A real Dask scheduler and two worker processes, on the loopback address only."""

import os
import pickle
import socket
import threading
import time
from functools import partial

import joblib
import numpy as np
import psutil
import pytest
import torch
from distributed import Client, LocalCluster, get_task_stream

import corral
from corral.cli import main
from corral.training.budget import Budget
from corral.training.cluster import Shared, remote_backend
from corral.training.parallel import spread
from tests.estimators.tables import mixed_table
from tests.tuning.problems import Perceptron, noisy

HOST = "127.0.0.1"


@pytest.fixture(scope="module")
def client():
    addresses = {"host": HOST, "dashboard_address": f"{HOST}:0", "worker_dashboard_address": None}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, scheduler_kwargs={"dashboard": False}, **addresses
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def on_dask(client):
    client.wait_for_workers(2, timeout=60)
    return partial(joblib.parallel_config, backend="dask", client=client)


def tasks_run(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def fit_table(effort="default"):
    X, y = mixed_table()
    return corral.CorralRegressor(effort, random_state=0).fit(X, y).predict(X)


def test_the_cluster_listens_on_loopback_only(client):
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listening = [each for process in family for each in process.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {HOST}


def test_a_table_fit_matches_the_local_one(client, on_dask):
    with on_dask(), get_task_stream(client) as stream:
        there = fit_table()
    assert len({task["worker"] for task in stream.data if "batch_of" in str(task["key"])}) == 2
    np.testing.assert_allclose(there, fit_table(), atol=1e-5)


def test_data_reaches_a_worker_once_and_jobs_get_one_thread(on_dask):
    def look(data):
        time.sleep(0.05)
        data.append(None)  # a copy sent anew would have lost this
        return os.getpid(), len(data), torch.get_num_threads()

    shared = Shared([np.zeros(1_000_000)])
    with on_dask():
        seen = spread([look] * 24, shared, 2, threads=4)
        assert shared.for_backend(remote_backend()) is shared.for_backend(remote_backend())
    workers = {pid for pid, _, _ in seen}
    assert len(workers) == 2
    assert os.getpid() not in workers
    for worker in workers:
        lengths = sorted(length for pid, length, _ in seen if pid == worker)
        assert lengths == list(range(lengths[0], lengths[0] + len(lengths)))
    assert {threads for _, _, threads in seen} == {1}


def test_killing_the_worker_that_got_the_data_loses_nothing(client, on_dask):
    pids, killed, finished = client.run(os.getpid), [], threading.Event()

    def kill_in_mid_run():
        while not killed and not finished.wait(0.01):
            holders = [each for key, each in client.who_has().items() if str(key).startswith("corral-data")]
            busy = [worker for worker, keys in client.processing().items() if "batch_of" in str(keys)]
            for worker in [worker for each in holders for worker in each if worker in busy][:1]:
                psutil.Process(pids[worker]).kill()
                killed.append(worker)

    killer = threading.Thread(target=kill_in_mid_run)
    killer.start()
    try:
        with on_dask():
            there = fit_table()
    finally:
        finished.set()
        killer.join()
    assert killed
    np.testing.assert_allclose(there, fit_table(), atol=1e-5)


@pytest.mark.parametrize("own_dropout", [0.0, 0.2])
def test_a_search_matches_the_local_one(client, on_dask, own_dropout):
    def search():
        return corral.search(lambda: Perceptron(own_dropout=own_dropout), noisy(60), epochs=2, seed=0)

    before = tasks_run(client)
    with on_dask():
        there = search()
    assert tasks_run(client) > before
    here = search()
    assert there.recipe == here.recipe
    torch.testing.assert_close(there.model.state_dict(), here.model.state_dict(), atol=1e-4, rtol=0)


def test_an_image_fit_runs_on_the_workers(client, on_dask):
    labels = np.arange(60) % 2
    images = (np.random.default_rng(0).integers(100, size=(60, 8, 8)) + 100 * labels[:, None, None]).astype(
        "uint8"
    )
    before = tasks_run(client)
    with on_dask():
        model = corral.CorralImageClassifier("fast", random_state=0, verbose=True).fit(images, labels)
    assert tasks_run(client) > before
    assert model.score(images, labels) > 0.9


def run_fit(tmp_path, out, *options):
    X, y = mixed_table(150)
    X.assign(y=y).to_csv(tmp_path / "train.csv", index=False)
    with pytest.raises(SystemExit) as stop:
        main(["fit", str(tmp_path / "train.csv"), "--target", "y", "--out", str(tmp_path / out), *options])
    return stop.value.code


def test_the_command_takes_a_scheduler(client, tmp_path):
    before = tasks_run(client)
    assert run_fit(tmp_path, "there", "--effort", "fast", "--scheduler", client.scheduler.address) == 0
    assert tasks_run(client) > before
    assert (tmp_path / "there" / "report.html").exists()
    assert run_fit(tmp_path, "here", "--effort", "fast", "--no-report") == 0
    there, here = (corral.load(tmp_path / name).scores_["y"].loss for name in ("there", "here"))
    assert there == pytest.approx(here, rel=1e-5)


def test_an_unreachable_scheduler_is_named(tmp_path, capsys):
    with socket.socket() as unheard:
        unheard.bind((HOST, 0))
        address = f"tcp://{HOST}:{unheard.getsockname()[1]}"
        assert run_fit(tmp_path, "model", "--scheduler", address) == 1
    assert f"none did at {address!r}" in capsys.readouterr().err
    assert not (tmp_path / "model").exists()


def test_a_budget_keeps_its_deadline_on_a_machine_with_another_uptime(monkeypatch):
    sent, uptime = pickle.dumps(Budget(1000)), time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: uptime() + 1e6)
    assert pickle.loads(sent).seconds_left() == pytest.approx(1000, abs=100)
    assert pickle.loads(pickle.dumps(Budget())).seconds_left() is None
