"""What each loss moves, what the hindsight feature sees, and how the scripts relate."""

from dataclasses import fields, replace

import pytest
import torch
from conftest import checkpoint, resume, train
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
    pg_reward_model: COMMON | {"reward_coef": TRUNK | {"phases", "reward_model"}},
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


def test_acting_and_learning_match_torchs_own_convolutions_and_lstm(build):
    """The log-probabilities in the loss are those of the paper's network, run afresh over the whole episode."""
    agent, tasks, _ = build(pg_reward_model)
    episodes = pg_reward_model.rollout(agent, tasks)

    first, second = agent.encoder[:2]
    x = episodes.observations[:-1].flatten(0, 1).permute(0, 3, 1, 2)
    x = nn.functional.conv2d(x, first.weight, first.bias).relu()
    x = nn.functional.conv2d(x, second.weight.view(4, 3, 3, 2).permute(0, 3, 1, 2), second.bias).relu()
    previous_rewards = torch.cat([torch.zeros(1, 8), episodes.rewards[:-1]]).unsqueeze(-1)
    lstm = nn.LSTM(17, 16)
    lstm.load_state_dict({f"{name}_l0": weight for name, weight in agent.lstm.state_dict().items()})
    states, _ = lstm(torch.cat([agent.encoder[2:](x).view(60, 8, 16), previous_rewards], -1))
    torch.testing.assert_close(episodes.log_probs, agent.policy(agent.torso(states)).log_softmax(-1))


def test_actions_are_drawn_from_the_policy_that_learns(build):
    agent, tasks, _ = build(pg, num_envs=500)
    agent.policy[0].bias.data = torch.tensor([2.0, 1, 0, -1])
    episodes = pg.rollout(agent, tasks)
    frequencies = episodes.actions.flatten().bincount() / episodes.actions.numel()
    torch.testing.assert_close(frequencies, episodes.log_probs.exp().mean((0, 1)), atol=0.007, rtol=0)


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
    agent, tasks, args = build(script, env="CartPole-v1", reward_noise=1)
    e = script.rollout(agent, tasks)
    padding = ~e.mask
    assert padding.any() and not e.rewards[padding].any()
    junk = e._replace(
        log_probs=e.log_probs - padding.unsqueeze(-1).float(),
        values=e.values + 9 * padding,
        actions=torch.where(padding, 1 - e.actions, e.actions),
    )
    if script is not pg:
        junk = junk._replace(states=e.states + 9 * padding.unsqueeze(-1))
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
    policy = torch.zeros(1, 5, 4), torch.zeros(1, 5)
    e = pg_reward_model.Episodes(torch.zeros(2, 5, 75), torch.ones(1, 5, 16), *policy, actions, rewards, actions >= 0)
    optimizer = torch.optim.Adam(agent.parameters(), 0.01)
    for _ in range(400):
        loss, _, estimates = pg_reward_model.compute_loss(agent, e, args)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert estimates["advantage"][0].tolist() == pytest.approx([0, 0, 0, 0, 1], abs=0.05)  # V is 0


def test_on_a_task_without_luck_the_reward_models_own_mistakes_leave_the_advantage_as_pgs(build):
    agent, _, args = build(pg_reward_model)
    agent.reward_model[-1].bias.data = torch.tensor([30.0, -30, 0, 0])  # predictions of ±3, where nothing is paid
    actions, rewards = torch.randint(2, (1, 4000)), torch.zeros(1, 4000)
    values = torch.randn(1, 4000)
    seen = torch.zeros(2, 4000, 75), torch.zeros(1, 4000, 16), torch.zeros(1, 4000, 4)
    e = pg_reward_model.Episodes(*seen, values, actions, rewards, actions >= 0)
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
    e = cca.Episodes(torch.zeros(1, 2000, 16), uniform, nothing, actions, nothing, actions >= 0)
    (slope,) = torch.autograd.grad(cca.compute_loss(agent, e, args)[1]["independence_loss"], delta)
    assert slope.item() == pytest.approx(0.05, rel=0.01)  # KL(π ‖ h) alone gives δ³


def test_with_the_detaches_rmsprop_cancels_the_hindsight_and_classifier_costs():
    for script, cost, network in ((hqca, "hindsight_coef", "tau_network"), (cca, "classifier_coef", "classifier")):
        name = f"{network}.8.bias"
        low, high = (checkpoint(train(script, total_timesteps=1, **{cost: x}))["agent"][name] for x in (0.1, 10))
        assert low.any()
        torch.testing.assert_close(low, high, rtol=1e-3, atol=0)


def bf16_gradient_error(script, agent, tasks, args):
    """The gradient's relative error. Outputs and cell states must stay in fp32."""
    agent.policy[0].weight.data *= 1e-4  # so that rounding changes no action
    cells = [module for module in agent.modules() if isinstance(module, nn.LSTMCell)]
    kinds, products, found = set(), set(), []
    for cell in cells:
        cell.register_forward_hook(lambda _, __, memory: kinds.update(part.dtype for part in memory))
    agent.torso.register_forward_hook(lambda _, __, features: products.add(features.dtype))
    for bf16 in (False, True):
        torch.manual_seed(1)
        args = replace(args, bf16=bf16, learning_rate=0)
        logs = script.update(agent, tasks, script.make_optimizer(agent, args), args)
        kinds |= {value.dtype for name, value in logs.items() if name != "steps"}
        found.append(torch.cat([weight.grad.flatten() for weight in agent.parameters()]))
    assert kinds == {torch.float32} and products == {torch.float32, torch.bfloat16}
    return (found[1] - found[0]).norm() / found[0].norm()


def test_bf16_keeps_the_gradient_and_leaves_outputs_and_cell_states_in_fp32(script, build):
    agent, tasks, args = build(script, hidden_size=32, num_envs=16, env_kwargs=["phases=5,10,5"])
    if script is cca:  # rounding flips some of its classifier's ReLUs; with smooth ones it is as exact as the rest
        assert bf16_gradient_error(script, agent, tasks, args) < 0.2
        agent.classifier = nn.Sequential(*(nn.GELU() if isinstance(x, nn.ReLU) else x for x in agent.classifier))
    assert bf16_gradient_error(script, agent, tasks, args) < 0.05


def test_bf16_keeps_the_gradient_of_its_longest_episode_and_refuses_a_longer_one():
    """Autocast sums a weight's gradient over the steps in bf16. At 1,500 steps that is off by a third."""
    found = []
    for bf16 in (False, True):
        kwargs = ["steps=256", "max_episode_steps=256"]
        args = pg.Args(env="my_tasks:Cue-v0", env_kwargs=kwargs, hidden_size=16, num_envs=1, device="cpu", bf16=bf16)
        agent, tasks = pg.build(args, {})
        agent.policy[0].weight.data *= 1e-4
        pg.update(agent, tasks, pg.make_optimizer(agent, args), args)
        found.append(torch.cat([weight.grad.flatten() for weight in agent.parameters()]))
    assert 0 < (found[1] - found[0]).norm() < 0.05 * found[0].norm()
    folder = train(pg, env="CartPole-v1", env_kwargs=["max_episode_steps=256"], bf16=True, total_timesteps=1)
    assert not checkpoint(resume(pg, folder, bf16=False, total_timesteps=200))["args"]["bf16"]
    with pytest.raises(pg.RunError, match="--bf16 needs a time limit of 256"):
        train(pg, env="CartPole-v1", env_kwargs=["max_episode_steps=257"], bf16=True)


def test_the_convolution_is_a_linear_layer_on_every_patch():
    layer, x = pg.Convolution(2, 3), torch.randn(4, 6, 7, 2)
    layer.bias.data.normal_()
    patches = x.unfold(1, 3, 1).unfold(2, 3, 1)
    torch.testing.assert_close(layer(x), (torch.einsum("bhwcij,ocij->bhwo", patches, layer.weight) + layer.bias).relu())
