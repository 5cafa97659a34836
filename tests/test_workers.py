"""--num-workers: a Gymnasium task's copies in other processes."""

import multiprocessing

import gymnasium as gym
import my_tasks
import pytest
import torch
from conftest import CPU, metrics, resume, train

import envs
import pg


def test_workers_change_no_number_may_change_on_resuming_and_end_with_the_run():
    settings = {"env": "CartPole-v1", "num_envs": 5, "total_timesteps": 500}
    folder = train(pg, num_workers=2, **settings)
    assert not multiprocessing.active_children()
    resume(pg, folder, num_workers=1, total_timesteps=900)
    assert metrics(folder) == metrics(train(pg, **settings | {"total_timesteps": 900}))


def test_no_worker_repeats_anothers_global_draws_even_in_a_task_that_cannot_be_imported():
    gym.register("Notebook-v0", lambda: my_tasks.GlobalDraws(steps=30))
    tasks = envs.make("Notebook-v0", 2, CPU, num_workers=2)
    tasks.reset()
    while not tasks.finished:
        tasks.step(torch.zeros(2, dtype=torch.long))
    tasks.close()
    assert not torch.equal(*torch.stack(tasks.seen).unbind(1))


def test_a_workers_fault_and_its_death_are_named():
    tasks = envs.make("CartPole-v1", 2, CPU, num_workers=2)
    tasks.reset()
    with pytest.raises(envs.TaskError, match=r"IndexError.*, at .*\.py:\d+"):
        tasks.step(torch.tensor([0, 7]))
    tasks.task.workers[1].kill()
    with pytest.raises(envs.TaskError, match="a worker process died"):
        tasks.reset()
    tasks.close()


@pytest.mark.parametrize("env", ["rktd", "my_tasks:Corridor"])
def test_a_batched_task_refuses_workers(env):
    with pytest.raises(envs.TaskError, match="--num-workers is for Gymnasium tasks"):
        train(pg, env=env, num_workers=2)
