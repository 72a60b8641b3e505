"""DDP and FSDP2, with two processes on loopback. Run as a script, this file is one of them."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import corral
from tests.regularizers.catalogue import attached, everything, problem, take_steps, trained

PER_EXAMPLE = corral.Recipe(
    corral.L2(0.1, anchor="initial"),
    corral.L1(0.01),
    corral.FGSM(0.1),
    corral.JacobianPenalty(0.1),
    corral.EMA(0.5),
)
RUNS = {
    "per example": ("mlp", PER_EXAMPLE),
    "everything": ("cnn", everything("cnn")),
    "no clean loss": ("cnn", corral.Recipe(corral.PGD(0.1, steps=1))),
}

AT_STEPS = corral.Recipe(
    *(corral.WeightDecay(0.5), corral.L1(0.01), corral.GroupLasso(0.01, over="inputs"), corral.MaxNorm(0.5)),
    *(corral.NormBall(0.6, norm="spectral"), corral.LabelSmoothing(0.1), corral.EMA(0.5)),
)
NOISY = corral.Recipe(
    corral.Mixup(1.0), corral.Dropout(0.3), corral.SparseActivations(0.1), corral.RDrop(1.0)
)
# Each rank has half of the batch or, where the noise depends on a row's place, all of it.
SHARDED_RUNS = {"halves": (AT_STEPS, 2), "noisy": (corral.Recipe(AT_STEPS, NOISY), 1)}


def sharded_mlp():
    model = problem("mlp")[0]
    for module in (model.body, model.left, model):
        fully_shard(module)
    return model


def outputs_after_training(model, recipe, rows):
    """With the live weights, the averaged ones, and the live ones again."""
    _, x, y = problem("mlp")
    objective, optimizer = attached(model, recipe, optimizer=torch.optim.Adam, lr=0.01)
    take_steps(objective, optimizer, x[4:][rows], y[4:][rows])
    with torch.no_grad():
        live = model(x)
        with objective.averaged():
            averaged = model(x)
        return live, averaged, model(x)


def run_sharded(rank):
    for part in (corral.L2(0.1), corral.WeightNoise(0.1), corral.FGSM(0.1), corral.PseudoLabels(1.0)):
        with pytest.raises(corral.CorralError, match=f"{type(part).__name__}.* sharded"):
            corral.Objective(sharded_mlp(), part)
    objective = corral.Objective(problem("mlp")[0], AT_STEPS)
    with pytest.raises(corral.CorralError, match="sharded after"):
        objective.attach(torch.optim.SGD(fully_shard(objective.model).parameters()))
    return {
        title: outputs_after_training(sharded_mlp(), recipe, slice(rank % parts, None, parts))
        for title, (recipe, parts) in SHARDED_RUNS.items()
    }


def run_rank(rank, folder):
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=2, rank=rank
    )
    states = {}
    for title, (name, recipe) in RUNS.items():
        (model, _, _), (_, x, y) = problem(name, seed=rank), problem(name)
        objective, optimizer = attached(model, recipe, seed=rank)
        take_steps(DistributedDataParallel(objective), optimizer, x[4:][rank::2], y[4:][rank::2])
        with objective.averaged():
            states[title] = {key: weight.detach().clone() for key, weight in model.named_parameters()}
    with pytest.raises(corral.CorralError, match="wrap the objective"):
        corral.Objective(DistributedDataParallel(problem("mlp")[0]))
    torch.save(states | run_sharded(rank), f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface as Linux does")
def test_two_ranks_agree_with_each_other_and_with_one_process(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command, root = [sys.executable, "-m", "tests.integrations.test_ddp"], Path(__file__).parents[2]
    ranks = [
        subprocess.Popen([*command, str(rank), tmp_path], env=environment, cwd=root) for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second, rtol=0, atol=0)
    model, x, y = problem("mlp")
    assert_close(first["per example"], trained(model, PER_EXAMPLE, x[4:], y[4:]))
    for title, (recipe, _) in SHARDED_RUNS.items():
        assert_close(first[title], outputs_after_training(problem("mlp")[0], recipe, slice(None)))


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
