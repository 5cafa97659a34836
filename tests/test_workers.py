"""--num-workers: a Gymnasium task's copies in other processes."""

import multiprocessing
from contextlib import closing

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


def test_a_notebooks_task_keeps_its_wrappers_in_a_worker_and_can_start_a_process_there():
    gym.register("Notebook-v0", lambda: (my_tasks.Parent(), my_tasks.tolled())[1])
    with closing(envs.make("Notebook-v0", 2, CPU, num_workers=2)) as tasks:
        assert tasks.paid[0].tolist() == [-0.2, -0.2]


def test_no_worker_repeats_anothers_global_draws():
    with closing(envs.make("my_tasks:GlobalDraws-v0", 2, CPU, env_kwargs=["steps=30"], num_workers=2)) as tasks:
        assert not torch.equal(*torch.stack(tasks.seen).unbind(1))


def test_a_workers_fault_and_its_death_are_named(capfd):
    with closing(envs.make("CartPole-v1", 2, CPU, num_workers=2)) as tasks:
        tasks.reset()
        with pytest.raises(envs.TaskError, match=r"IndexError.*, at .*\.py:\d+"):
            tasks.step(torch.tensor([0, 7]))
        tasks.task.workers.processes[0].kill()
        with pytest.raises(envs.TaskError, match="a worker process died"):
            tasks.reset()
    assert not capfd.readouterr().err


def test_a_refused_task_leaves_no_worker_behind():
    with pytest.raises(envs.TaskError, match="NaN or infinite reward"):
        envs.make("my_tasks:Toy-v0", 2, CPU, env_kwargs=["fault=reward"], num_workers=2)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("env", ["rktd", "my_tasks:Corridor"])
def test_a_batched_task_refuses_workers(env):
    with pytest.raises(envs.TaskError, match="--num-workers is for Gymnasium tasks"):
        train(pg, env=env, num_workers=2)
