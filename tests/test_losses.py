"""What each loss moves, what the hindsight feature sees, and how the scripts relate."""

import re
from dataclasses import fields, replace
from unittest import mock

import migrate
import pytest
import torch
from conftest import FIXTURES, checkpoint, episodes_of, metrics, one_step_episodes, train
from torch import nn

import cca
import drl
import fqca
import hqca
import pg
import pg_reward_model
import qca

TRUNK = {"encoder", "lstm"}
ACTOR = TRUNK | {"torso", "policy"}
COMMON = {"pg_coef": ACTOR, "ent_coef": ACTOR, "explore_coef": ACTOR, "vf_coef": TRUNK | {"torso", "value"}}
QUANTILE = COMMON | {"quantile_coef": TRUNK | {"critic"}}
MOVES = {
    pg: COMMON,
    pg_reward_model: COMMON | {"reward_coef": TRUNK | {"phases", "reward_model", "factors", "gates"}},
    drl: QUANTILE,
    qca: QUANTILE,
    hqca: QUANTILE | {"hindsight_coef": {"backward_lstm", "tau_network"}},
    cca: COMMON
    | {
        "residual_coef": {"backward_lstm", "residual"},
        "classifier_coef": {"classifier"},
        "independence_coef": {"backward_lstm"},
    },
    fqca: COMMON
    | {"quantile_coef": TRUNK | {"critic", "state_embedding", "level_embedding"}, "fraction_coef": {"proposal"}},
}


def gradients(script, agent, episodes, args):
    loss = script.compute_loss(agent, episodes, args)[0]
    names, weights = zip(*agent.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True), strict=True))


def test_the_defaults_are_table_1_and_appendix_d(script):
    paper = {"optimizer": "rmsprop", "learning_rate": 5e-4, "gamma": 0.9999, "pg_coef": 1, "ent_coef": 0.01}
    paper |= {"hidden_size": 128, "layer_norm": False, "vf_coef": 0.1, "explore_coef": 0}
    paper |= {"gae_lambda": 1, "discount_gradient": False}
    critic = {"num_quantiles": 5, "kappa": 1, "quantile_coef": 0.1, "action_scale": 1}
    paper |= {
        "pg": {},
        "pg_reward_model": {},
        "cca": {"vf_coef": 0.01, "residual_coef": 0.01, "classifier_coef": 0.005, "independence_coef": 100},
        "hqca": critic | {"num_quantiles": 10, "hindsight_coef": 0.01},
    }.get(script.__name__, critic)
    assert {name: getattr(script.Args(), name) for name in paper} == paper


def test_each_loss_moves_exactly_its_own_parameters(script, build):
    agent, tasks, args = build(script)
    episodes = script.rollout(agent, tasks)
    costs = {field.name for field in fields(args) if field.name.endswith("_coef")} - {"fraction_ent_coef"}
    assert costs == MOVES[script].keys()
    for cost, expected in MOVES[script].items():
        alone = replace(args, **dict.fromkeys(costs, 0.0) | {cost: 1.0})
        moved = {name.split(".")[0] for name, grad in gradients(script, agent, episodes, alone).items() if grad.any()}
        assert moved == expected, cost


@pytest.mark.parametrize("lengths", ["even", "uneven"])
def test_with_the_weights_and_episodes_of_release_0_8_1_the_gradient_is_that_releases(script, lengths):
    """That release wrote the fixture. It learned from the pass that acted, one LSTM cell step at a time.

    Its reward model had no gates, factors or mark of the end. Migration makes them neutral, and the rest is compared.
    """
    case = torch.load(FIXTURES / "gradients-0.8.1.pt", weights_only=True)[f"{script.__name__} {lengths}"]
    weights, expected = (
        {name + "_l0" * ("lstm" in name): x for name, x in case[part].items()} for part in ("weights", "gradient")
    )
    views, args = case["episodes"].pop("views"), script.Args(**case["args"])
    episodes = episodes_of(script, observations=views[:-1], next_observations=views[1:], **case["episodes"])
    agent = script.Agent(views.shape[2:], case["num_actions"], args)
    if script is pg_reward_model:
        weights = migrate.with_gates({"agent": weights, "optimizer": {}})["agent"]
    agent.load_state_dict(weights)
    assert episodes.mask.all() == (lengths == "even") and args.discount_gradient
    found = gradients(script, agent, episodes, args)
    if script is pg_reward_model:
        found = {name: x for name, x in found.items() if not name.startswith(("factors", "gates"))}
        found["reward_model.0.weight"] = found["reward_model.0.weight"][:, 1:]
    for name, gradient in found.items():
        assert (gradient - expected[name]).norm() < 1e-4 * expected[name].norm(), name


@pytest.mark.parametrize("gae_lambda", [0, 0.7, 1])
def test_pgs_advantage_is_gaes_and_the_value_is_fitted_to_a_fixed_target(gae_lambda, build):
    """The oracle is Eq. 16 of "High-Dimensional Continuous Control Using Generalized Advantage Estimation"."""
    agent, tasks, args = build(pg, env="CartPole-v1", reward_noise=1, gamma=0.9, gae_lambda=gae_lambda)
    episodes = pg.rollout(agent, tasks)
    values = agent(episodes.observations, episodes.rewards)[2].detach()
    expected = torch.zeros_like(values)
    for b, length in enumerate(episodes.mask.sum(0)):
        v = [*values[:length, b], 0]
        deltas = [episodes.rewards[t, b] + 0.9 * v[t + 1] - v[t] for t in range(length)]
        for t in range(length):
            expected[t, b] = sum((0.9 * gae_lambda) ** k * delta for k, delta in enumerate(deltas[t:]))
    _, logs, estimates = pg.compute_loss(agent, episodes, args)
    assert not episodes.mask.all()
    torch.testing.assert_close(estimates["advantage"] * episodes.mask, expected)
    (slope,) = torch.autograd.grad(logs["value_loss"], agent.value[0].bias)
    assert slope.item() == pytest.approx(-2 * expected[episodes.mask].mean().item(), rel=1e-4)


@pytest.mark.parametrize("env", ["rktd", "CartPole-v1"])
def test_acting_and_learning_give_the_same_policy(script, env, build):
    agent, tasks, _ = build(script, env=env, layer_norm=True)
    logits = []
    with agent.policy.register_forward_hook(lambda _, __, output: logits.append(output)):
        episodes = script.rollout(agent, tasks)
    assert episodes.rewards.any() and not any(x.requires_grad for x in (*logits, *episodes))
    torch.testing.assert_close(agent(episodes.observations, episodes.rewards)[1], torch.stack(logits).log_softmax(-1))


def test_actions_are_drawn_from_the_policy_that_learns(build):
    agent, tasks, _ = build(pg, num_envs=500)
    agent.policy[0].bias.data = torch.tensor([2.0, 1, 0, -1])
    episodes = pg.rollout(agent, tasks)
    frequencies = episodes.actions.flatten().bincount() / episodes.actions.numel()
    probs = agent(episodes.observations, episodes.rewards)[1].exp()
    torch.testing.assert_close(frequencies, probs.mean((0, 1)), atol=0.007, rtol=0)


def test_quantiles_rise_can_be_negative_and_follow_the_value(build):
    agent, _, _ = build(qca)
    states = 5 * torch.randn(200, 16)
    quantiles = agent.quantiles(states, torch.zeros(200))
    assert (quantiles.diff() >= 0).all() and (quantiles[..., 0] < 0).any()
    torch.testing.assert_close(agent.quantiles(states, torch.full((200,), 3.0)), quantiles + 3)


@pytest.mark.parametrize("script", [hqca, cca])
def test_hindsight_sees_the_future_and_neither_the_past_nor_the_padding(script, build):
    agent, _, _ = build(script)
    lengths = [6, 3, 1]
    mask = torch.arange(6).unsqueeze(1) < torch.tensor(lengths)
    inputs = torch.randn(6, 3, 16), torch.randn(6, 3)
    by_state, by_reward = torch.autograd.functional.jacobian(lambda *x: agent.hindsight(*x, mask).sum(-1), inputs)
    for b, length in enumerate(lengths):
        for t in range(length):
            assert by_reward[t, b].nonzero().tolist() == [[s, b] for s in range(t, length)]
            assert by_state[t, b].any(-1).nonzero().tolist() == [[s, b] for s in range(t + 1, length)]


def test_padding_reaches_no_loss_statistic_or_gradient(script, build):
    agent, tasks, args = build(script, env="CartPole-v1", reward_noise=1, gae_lambda=0.8)
    e = script.rollout(agent, tasks)
    padding = ~e.mask
    assert padding.any() and not e.rewards[padding].any()
    views = {name: x + 9 * padding.unsqueeze(-1) for name, x in e._asdict().items() if name.endswith("observations")}
    junk = e._replace(actions=torch.where(padding, 1 - e.actions, e.actions), **views)
    torch.testing.assert_close(*(script.compute_loss(agent, x, args)[1] for x in (e, junk)))
    torch.testing.assert_close(*(gradients(script, agent, x, args) for x in (e, junk)))


def test_with_qcas_level_and_no_hindsight_loss_hqcas_gradients_are_qcas(build, monkeypatch):
    plain, tasks, plain_args = build(qca, num_quantiles=7)
    agent, _, args = build(hqca, num_quantiles=7, hindsight_coef=0)
    agent.load_state_dict(plain.state_dict(), strict=False)

    def run(script, agent, args):
        torch.manual_seed(1)
        grads = gradients(script, agent, script.rollout(agent, tasks), args)
        return {name: grads[name] for name, _ in plain.named_parameters()}

    expected = run(qca, plain, plain_args)
    assert not torch.allclose(run(hqca, agent, args)["policy.0.bias"], expected["policy.0.bias"])
    levels = []
    monkeypatch.setattr(hqca, "luck_level", lambda *x: levels.append(qca.luck_level(*x)) or levels[-1])
    monkeypatch.setattr(hqca, "hindsight_level", lambda *_: levels[-1])
    torch.testing.assert_close(run(hqca, agent, args), expected)


def test_the_reward_model_finds_each_actions_mean_reward_under_skewed_noise(build):
    """A median would be −2 for the first action."""
    agent, _, args = build(pg_reward_model, vf_coef=0, reward_coef=1)
    actions, rewards = torch.tensor([[0, 0, 0, 0, 1]]), torch.tensor([[-2.0, -2, -2, 6, 1]])
    outputs = torch.ones(1, 5, 16), torch.zeros(1, 5, 4), torch.zeros(1, 5)
    e = one_step_episodes(pg_reward_model, agent, actions, rewards, *outputs)
    optimizer = torch.optim.Adam(agent.parameters(), 0.01)
    for _ in range(400):
        loss, _, estimates = pg_reward_model.compute_loss(agent, e, args)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert estimates["advantage"][0].tolist() == pytest.approx([0, 0, 0, 0, 1], abs=0.05)  # V is 0


@pytest.mark.parametrize("marker", ["flag", "end"])
def test_the_reward_model_finds_a_rare_product_of_two_inputs_among_irrelevant_ones(marker):
    """One step in ten pays the product of two signs, every step adds N(0, 1), and 24 more inputs mean nothing."""
    args = pg_reward_model.Args(hidden_size=32, learning_rate=2e-3, pg_coef=0, vf_coef=0, ent_coef=0)
    agent = pg_reward_model.Agent((27,), 2, args)
    optimizer = pg_reward_model.make_optimizer(agent, args)

    def batch(size, noise):
        signs = torch.randn(size, 2).sign().expand(11, -1, -1)
        pays = torch.arange(11).unsqueeze(1) == (torch.randint(10, (size,)) if marker == "flag" else torch.tensor([9]))
        flag = (2.0 * pays * (marker == "flag")).expand(11, size).unsqueeze(-1)
        views = torch.cat([signs, flag, torch.randn(11, size, 24)], -1)
        rewards = (pays * signs.prod(-1))[:-1] + noise * torch.randn(10, size)
        actions = torch.randint(2, (10, size))
        return pg_reward_model.Episodes(views[:-1], actions, 0.3 * rewards, actions >= 0, views[1:])

    for _ in range(250):
        optimizer.zero_grad()
        pg_reward_model.compute_loss(agent, batch(16, noise=1), args)[0].backward()
        optimizer.step()
    clean = batch(500, noise=0)
    assert pg_reward_model.compute_loss(agent, clean, args)[1]["reward_loss"] < 0.5 * clean.rewards.square().mean()


def test_on_a_task_without_luck_the_reward_models_own_mistakes_leave_the_advantage_as_pgs(build):
    agent, _, args = build(pg_reward_model)
    agent.reward_model[-1].bias.data = torch.tensor([30.0, -30, 0, 0])  # predictions of ±3, where nothing is paid
    actions, rewards = torch.randint(2, (1, 4000)), torch.zeros(1, 4000)
    values = torch.randn(1, 4000)
    outputs = torch.zeros(1, 4000, 16), torch.zeros(1, 4000, 4), values
    e = one_step_episodes(pg_reward_model, agent, actions, rewards, *outputs)
    torch.testing.assert_close(pg_reward_model.compute_loss(agent, e, args)[2]["advantage"], -values, atol=0.1, rtol=0)


def test_ccas_independence_loss_has_the_mutual_informations_gradient_on_a_faint_leak(build):
    """Φ = N(0, 1) ± δ by the action, and the classifier is Bayes's. I(A; Φ) ≈ δ²/2, so its slope in δ is δ."""
    agent, _, args = build(cca)
    delta = torch.tensor(0.05, requires_grad=True)
    actions = torch.arange(2).repeat_interleave(1000).unsqueeze(0)
    noise = torch.special.ndtri((torch.arange(1000) + 0.5) / 1000).repeat(2)
    agent.hindsight = lambda *_: (noise + delta * (2 * actions - 1)).unsqueeze(-1).expand(1, 2000, 16)
    agent.classifier = nn.Linear(32, 2, bias=False)
    agent.classifier.weight.data = torch.outer(torch.tensor([-0.05, 0.05]), torch.eye(32)[-1])
    nothing = torch.zeros(1, 2000)
    uniform = torch.zeros(1, 2000, 2).log_softmax(-1)
    e = one_step_episodes(cca, agent, actions, nothing, torch.zeros(1, 2000, 16), uniform, nothing)
    (slope,) = torch.autograd.grad(cca.compute_loss(agent, e, args)[1]["independence_loss"], delta)
    assert slope.item() == pytest.approx(0.05, rel=0.01)  # KL(π ‖ h) alone gives δ³


def test_with_the_detaches_rmsprop_cancels_the_hindsight_and_classifier_costs():
    for script, cost, network in ((hqca, "hindsight_coef", "tau_network"), (cca, "classifier_coef", "classifier")):
        name = f"{network}.8.bias"
        low, high = (checkpoint(train(script, total_timesteps=1, **{cost: x}))["agent"][name] for x in (0.1, 10))
        assert low.any()
        torch.testing.assert_close(low, high, rtol=1e-3, atol=0)


needs_bf16 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="this CPU has no bf16")


def bf16_gradient_error(script, agent, tasks, args):
    """The relative error that bf16 makes in the gradient of one update."""
    agent.policy[0].weight.data *= 1e-4  # so that rounding changes no action
    found = []
    for bf16 in (False, True):
        torch.manual_seed(1)
        args = replace(args, learning_rate=0)
        with mock.patch.object(script, "uses_bf16", return_value=bf16):  # even though these batches are small
            script.update(agent, tasks, script.make_optimizer(agent, args), args)
        found.append(torch.cat([weight.grad.flatten() for weight in agent.parameters()]))
    return (found[1] - found[0]).norm() / found[0].norm()


@needs_bf16
def test_bf16_keeps_the_gradient(script, build):
    agent, tasks, args = build(script, hidden_size=32, num_envs=16, env_kwargs=["phases=5,10,5"])
    if script is cca:  # rounding flips some of its classifier's ReLUs; with smooth ones it is as exact as the rest
        assert bf16_gradient_error(script, agent, tasks, args) < 0.3
        agent.classifier = nn.Sequential(*(nn.GELU() if isinstance(x, nn.ReLU) else x for x in agent.classifier))
    assert 0 < bf16_gradient_error(script, agent, tasks, args) < 0.05


@needs_bf16
def test_bf16_keeps_the_gradient_of_a_long_episode(build):
    """A weight's gradient is a sum over the steps. Summed in bf16, that of 1,500 steps is off by a third."""
    agent, tasks, args = build(pg, num_envs=1, env_kwargs=["phases=5,1490,5"])
    assert bf16_gradient_error(pg, agent, tasks, args) < 0.05


def first_update(capsys, **settings):
    """The precision that a run's first line names, and its first gradient's norm."""
    folder = train(pg, total_timesteps=1, env_kwargs=["phases=2,2,2"], **settings)
    return re.search(r"on cpu in (\w+),", capsys.readouterr().out)[1], metrics(folder)[0]["grad_norm"]


@needs_bf16
def test_a_large_batch_trains_in_bf16_only_when_asked(capsys):
    default, asked = (first_update(capsys, hidden_size=128, num_envs=256, **flag) for flag in ({}, {"bf16": True}))
    assert (default[0], asked[0]) == ("fp32", "bf16") and default[1] != asked[1]


@pytest.mark.parametrize(("num_envs", "has_bf16"), [(16, True), (256, False)])
def test_a_small_batch_or_a_cpu_without_bf16_trains_in_fp32(capsys, monkeypatch, num_envs, has_bf16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    default, asked = (first_update(capsys, hidden_size=128, num_envs=num_envs, bf16=on) for on in (False, True))
    assert default == asked and asked[0] == "fp32"


def test_the_convolution_is_a_linear_layer_on_every_patch():
    layer, x = pg.Convolution(2, 3), torch.randn(4, 6, 7, 2)
    layer.bias.data.normal_()
    patches = x.unfold(1, 3, 1).unfold(2, 3, 1)
    torch.testing.assert_close(layer(x), (torch.einsum("bhwcij,ocij->bhwo", patches, layer.weight) + layer.bias).relu())
