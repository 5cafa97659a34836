"""The paper's three tasks, played by scripted players."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import envs

UP, DOWN, LEFT, RIGHT = range(4)
CPU = torch.device("cpu")


def play(tasks, player, seed=0):
    obs, _ = tasks.reset(seed=seed)
    steps = []
    while not tasks.finished:
        action = torch.as_tensor(player(tasks, obs)).expand(tasks.num_envs)
        obs, reward, terminated, _, info = tasks.step(action)
        steps.append((obs, reward, info["noise"], terminated))
    return *map(torch.stack, zip(*steps, strict=True)), info["score"]


def towards_nearest(tasks, tile):
    """Walk to the nearest `tile`, by way of the key room's neck if that is in between."""
    cells = torch.arange(tasks.board.shape[1])
    rows = cells // tasks.width - tasks.position // tasks.width
    columns = cells % tasks.width - tasks.position % tasks.width
    goal = (rows.abs() + columns.abs() + 1000 * (tasks.board != tile)).argmin(1, keepdim=True)
    row, column = rows.gather(1, goal)[:, 0], columns.gather(1, goal)[:, 0]
    vertical = torch.where(row < 0, UP, DOWN)
    action = torch.where(row != 0, vertical, torch.where(column < 0, LEFT, RIGHT))
    blocked = tasks.ahead(action)[1] == envs.WALL
    return torch.where(blocked, torch.where(tasks.position[:, 0] % tasks.width < 4, RIGHT, LEFT), action)


def key_player(tasks, obs):
    return towards_nearest(tasks, envs.KEY if tasks.t < 15 else envs.APPLE) if tasks.t < 45 else UP


def keyless_player(tasks, obs):
    return DOWN if tasks.t < 45 else UP


def query_player(colour_blind):
    def player(tasks, obs):
        if tasks.t % 15 == 7:  # at the junction, with both squares in view
            good = torch.tensor(envs.PALETTE[envs.SQUARE : envs.SQUARE + 5]) / 127.5 - 1
            left_is_good = (obs[:, 2, 0].unsqueeze(1) == good).all(-1).any(-1)
            player.side = torch.where(left_is_good | colour_blind, LEFT, RIGHT)
        return player.side if tasks.t % 15 in (7, 8) else UP

    return player


@pytest.mark.parametrize("env_id", ["HVKTD-v0", "RKTD-v0", "Combinatorial-v0"])
def test_numpy_view_passes_gymnasiums_checker(env_id):
    check_env(gym.make(env_id, render_mode="rgb_array", noise_scale=0.5).unwrapped)


@pytest.mark.parametrize(("env_id", "name"), envs.IDS.items())
def test_a_papers_task_is_the_same_in_any_letter_case_of_its_name_or_id(env_id, name):
    for env in (env_id, env_id.lower(), env_id.upper(), name.upper(), name.title()):
        assert envs.spelling(env) == name and envs.defaults(env) == envs.defaults(name)
        assert type(envs.make(env, 1, CPU)) is envs.TASKS[name]


def test_numpy_view_shows_the_papers_colours():
    obs, _ = gym.make("RKTD-v0").reset(seed=0)
    assert obs[2, 2].tolist() == [228, 148, 109]
    assert {(25, 25, 25), (204, 204, 204)} <= set(map(tuple, obs.reshape(-1, 3).tolist()))


@pytest.mark.parametrize("task", ["hvktd", "rktd"])
def test_the_door_pays_once_and_only_with_the_key(task):
    tasks = envs.make(task, 500, CPU, noise_scale=0)
    _, rewards, _, terminated, score = play(tasks, key_player)
    assert terminated.sum(1).tolist() == [0] * 59 + [500]
    assert (score == 1).all() and (rewards[46] == 1).all()
    assert not rewards[:15].any() and (rewards[45:].sum(0) == 1).all()
    _, rewards, _, _, score = play(tasks, lambda t, o: key_player(t, o) if t.t < 45 else [UP, UP, DOWN][t.t % 3])
    assert (rewards[45:].sum(0) == 1).all()
    _, rewards, _, _, score = play(tasks, keyless_player)
    assert not score.any() and not rewards[45:].any()


def test_the_last_room_looks_the_same_with_and_without_the_key():
    tasks = envs.make("rktd", 50, CPU)
    with_key, without = play(tasks, key_player)[0], play(tasks, keyless_player)[0]
    assert torch.equal(with_key[44:46], without[44:46])
    assert not torch.equal(with_key[46], without[46])  # one goes through the door


def test_rktd_pays_a_standard_normal_on_each_of_thirty_steps():
    _, rewards, noise, _, _ = play(envs.make("rktd", 4000, CPU), keyless_player)
    assert torch.equal(rewards, noise) and not rewards[:15].any() and not rewards[45:].any()
    assert rewards[15:45].mean().abs() < 0.01
    assert rewards[15:45].var(1).tolist() == pytest.approx([1] * 30, abs=0.1)
    assert rewards.sum(0).var() == pytest.approx(30, rel=0.07)


def test_hvktd_has_ten_apples_each_paying_minus_8_or_8_point_2_by_its_own_draw():
    tasks = envs.make("hvktd", 4000, CPU)
    tasks.reset(seed=0)
    assert ((tasks.board == envs.APPLE).sum(1) == 10).all()
    rewards = play(tasks, key_player)[1][15:45]
    eaten = (rewards != 0).sum(0)
    assert rewards.unique().tolist() == pytest.approx([-8, 0, 8.2])
    assert torch.equal(eaten, 10 - (tasks.board == envs.APPLE).sum(1))
    assert (rewards > 0).sum() / eaten.sum() == pytest.approx(0.5, abs=0.01)
    assert rewards.sum(0).var() == pytest.approx(eaten.float().mean().item() * 8.1**2, rel=0.07)


@pytest.mark.parametrize(("noise_scale", "values"), [(1, [1, 10]), (0, [5.5])])
def test_ccas_apples_all_pay_1_or_all_pay_10_by_a_new_coin_in_each_episode(noise_scale, values):
    tasks = envs.make("hvktd", 4000, CPU, noise_scale, env_kwargs=["cca_apples=true"])
    worths = []
    for seed in (0, None):
        rewards = play(tasks, key_player, seed)[1][15:45]
        worth = rewards.max(0).values
        assert torch.equal(rewards.sum(0), worth * (10 - (tasks.board == envs.APPLE).sum(1)))
        assert worth[worth > 0].unique().tolist() == values
        worths.append(worth)
    worths = torch.stack(worths)[:, (worths[0] > 0) & (worths[1] > 0)]
    assert worths.mean() == pytest.approx(5.5, abs=0.3)
    assert (worths[0] == worths[1]).float().mean() == pytest.approx(1 / len(values), abs=0.04)


def test_ccas_apples_are_asked_for_with_true_or_false():
    with pytest.raises(envs.TaskError, match="cca_apples must be true or false, not 'maybe'"):
        envs.make("hvktd", 1, CPU, env_kwargs=["cca_apples=maybe"])


def test_every_apple_layout_can_be_cleared_in_thirty_steps():
    """Held-Karp over the order of the ten apples: the best return is the paper's 2."""
    tasks = envs.make("hvktd", 1000, CPU)
    tasks.reset(seed=0)
    cells = (tasks.board == envs.APPLE).nonzero()[:, 1].view(-1, 10).numpy()
    points = np.stack(np.divmod(cells, tasks.width), -1)
    apart = np.abs(points[:, :, None] - points[:, None]).sum(-1)
    start = np.abs(points - divmod(tasks.marks.index("2"), tasks.width)).sum(-1)
    best = np.full((1024, 1000, 10), 99)
    for visited in range(1, 1024):
        for last in (i for i in range(10) if visited >> i & 1):
            rest = visited ^ 1 << last
            best[visited, :, last] = (best[rest] + apart[:, last]).min(1) if rest else start[:, last]
    assert best[-1].min(1).max() <= 30


def test_nine_rooms_for_a_player_who_sees_colour_and_four_and_a_half_for_one_who_does_not():
    tasks = envs.make("combinatorial", 2000, CPU)
    _, rewards, _, _, score = play(tasks, query_player(colour_blind=False))
    assert len(rewards) == 130 and (score == 9).all()
    assert rewards.any(1).nonzero()[:, 0].tolist() == list(range(8, 130, 15))
    score = play(tasks, query_player(colour_blind=True))[-1]
    assert score.mean() == pytest.approx(4.5, abs=0.1)
    assert score.var() == pytest.approx(9 / 4, rel=0.1)  # each room is drawn afresh


def test_a_good_pickup_pays_one_and_a_half_plus_a_uniform_draw_that_the_answer_square_shows():
    obs, rewards, *_ = play(envs.make("combinatorial", 2000, CPU), query_player(colour_blind=False))
    draws = rewards[8::15] - 1.5
    assert 0 <= draws.min() < 0.01 and 4.99 < draws.max() <= 5
    assert (draws.mean(), draws.var()) == pytest.approx((2.5, 25 / 12), rel=0.02)
    red = (obs[12::15, :, 0, 2, 0] + 1) / 2
    assert torch.allclose(5 * red, draws[:8], atol=0.03)


@pytest.mark.parametrize("task", envs.TASKS)
def test_noise_scale_scales_the_noise_and_nothing_else(task):
    player = query_player(colour_blind=True) if task == "combinatorial" else key_player
    (obs, full, noise, *_), (same, mean, *_), (_, double, *_) = (
        play(envs.make(task, 2000, CPU, scale), player) for scale in (1, 0, 2)
    )
    assert torch.equal(obs, same)
    assert torch.allclose(full, mean + noise) and torch.allclose(double, mean + 2 * noise)
    assert noise.sum(0).mean().abs() < 0.1 * noise.sum(0).std()


def test_a_step_after_the_end_is_refused():
    tasks = envs.make("rktd", 1, CPU)
    play(tasks, keyless_player)
    with pytest.raises(gym.error.ResetNeeded):
        tasks.step(torch.tensor([UP]))
