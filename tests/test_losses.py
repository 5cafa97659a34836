"""What each loss moves, what the hindsight feature sees, and how the scripts relate."""

import math
from dataclasses import fields, replace

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, kl_divergence

import cca
import drl
import fqca
import hqca
import pg
import qca

TRUNK = {"encoder", "lstm"}
ACTOR = TRUNK | {"torso", "policy"}
COMMON = {"pg_coef": ACTOR, "ent_coef": ACTOR, "explore_coef": ACTOR, "vf_coef": TRUNK | {"torso", "value"}}
QUANTILE = COMMON | {"quantile_coef": TRUNK | {"critic"}}
MOVES = {
    pg: COMMON,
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
ESTIMATORS = [(script, {}) for script in (pg, drl, qca, fqca)]
ESTIMATORS += [(script, {"hindsight": kind}) for script in (hqca, cca) for kind in ("full", "surprise")]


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
        "cca": {"vf_coef": 0.01, "residual_coef": 0.01, "classifier_coef": 0.005, "independence_coef": 100},
        "hqca": critic | {"num_quantiles": 10, "hindsight_coef": 0.01, "hindsight": "full"},
    }.get(script.__name__, critic)
    assert {name: getattr(script.Args(), name) for name in paper} == paper


def test_the_action_scale_shrinks_the_differences_between_actions_and_keeps_their_mean():
    outputs = torch.tensor([[0.0, 10.0], [4.0, 20.0]])  # [A, m]
    assert qca.shrink(outputs, 1).tolist() == outputs.tolist()
    assert qca.shrink(outputs, 0.25).tolist() == [[1.5, 13.75], [2.5, 16.25]]


def test_each_loss_moves_exactly_its_own_parameters(script, build):
    agent, tasks, args = build(script, **{"hindsight": "full"} if script is hqca else {})
    episodes = script.rollout(agent, tasks)
    costs = {field.name for field in fields(args) if field.name.endswith("_coef")} - {"fraction_ent_coef"}
    assert costs == MOVES[script].keys()
    for cost, expected in MOVES[script].items():
        alone = replace(args, **dict.fromkeys(costs, 0.0) | {cost: 1.0})
        moved = {name.split(".")[0] for name, grad in gradients(script, agent, episodes, alone).items() if grad.any()}
        assert moved == expected, cost


def test_acting_and_learning_match_torchs_own_convolutions_and_lstm(build):
    """The log-probabilities in the loss are those of the paper's network, run afresh over the whole episode."""
    agent, tasks, _ = build(pg)
    episodes = pg.rollout(agent, tasks)

    first, second = agent.encoder[1][0], agent.encoder[3][0]
    x = episodes.observations[:-1].flatten(0, 1).permute(0, 3, 1, 2)
    x = nn.functional.conv2d(x, first.weight.view(2, 3, 3, 3), first.bias).relu()
    x = nn.functional.conv2d(x, second.weight.view(4, 3, 3, 2).permute(0, 3, 1, 2), second.bias).relu()
    previous_rewards = torch.cat([torch.zeros(1, 8), episodes.rewards[:-1]]).unsqueeze(-1)
    lstm = nn.LSTM(17, 16)
    lstm.load_state_dict({f"{name}_l0": weight for name, weight in agent.lstm.state_dict().items()})
    states, _ = lstm(torch.cat([agent.encoder[4:](x).view(60, 8, 16), previous_rewards], -1))
    torch.testing.assert_close(episodes.log_probs, agent.policy(agent.torso(states)).log_softmax(-1))


def test_actions_are_drawn_from_the_policy_that_learns(build):
    agent, tasks, _ = build(pg, num_envs=500)
    agent.policy[0].bias.data = torch.tensor([2.0, 1, 0, -1])
    episodes = pg.rollout(agent, tasks)
    frequencies = episodes.actions.flatten().bincount() / episodes.actions.numel()
    torch.testing.assert_close(frequencies, episodes.log_probs.exp().mean((0, 1)), atol=0.007, rtol=0)


@pytest.mark.parametrize(("settings", "weight"), [({}, 0.9), ({"discount_gradient": False}, 1)])
def test_policy_term_is_equation_1_with_its_discount_unless_turned_off(build, settings, weight):
    agent, tasks, args = build(pg, gamma=0.9, vf_coef=0, ent_coef=0, num_envs=2, **settings)
    e = pg.rollout(agent, tasks)
    total = 0
    for t in range(60):
        for b in range(2):
            z = sum(0.9 ** (s - t) * e.rewards[s, b].item() for s in range(t, 60))
            total += weight**t * e.log_probs[t, b, e.actions[t, b]].item() * (z - e.values[t, b].item())
    assert pg.compute_loss(agent, e, args)[0].item() == pytest.approx(-total / 120, rel=1e-4)


def test_drl_subtracts_its_critics_mean(build):
    agent, tasks, args = build(drl, gamma=1)
    e = drl.rollout(agent, tasks)
    mean = torch.einsum("ba,bam->b", e.log_probs[0].exp(), agent.quantiles(e.states[0], e.values[0])) / 5
    torch.testing.assert_close(drl.compute_loss(agent, e, args)[1][0], e.rewards.sum(0) - mean)


def test_qca_subtracts_the_baseline_at_the_level_of_the_action_taken(build):
    agent, tasks, args = build(qca, gamma=1, noise_scale=0.1)
    e = qca.rollout(agent, tasks)
    quantiles, z = agent.quantiles(e.states[0], e.values[0]), e.rewards.sum(0)
    level = qca.luck_level(quantiles[range(8), e.actions[0]], z)
    expected = z - qca.luck_baseline(quantiles, e.log_probs[0].exp(), level)
    torch.testing.assert_close(qca.compute_loss(agent, e, args)[1][0], expected)


def test_ccas_three_losses_equal_torchs_own_formulas(build):
    agent, tasks, args = build(cca, gamma=1)
    agent.classifier[-1].bias.data = torch.tensor([2.0, 0, -1, 0])
    e = cca.rollout(agent, tasks)
    _, advantage, stats = cca.compute_loss(agent, e, args)
    both = torch.cat([e.states, agent.hindsight(e.states, e.rewards, e.mask)], -1)
    policy, classifier = Categorical(logits=e.log_probs), Categorical(logits=e.log_probs + agent.classifier(both))
    torch.testing.assert_close(stats["independence_loss"], kl_divergence(policy, classifier).mean())
    torch.testing.assert_close(stats["classifier_loss"], -classifier.log_prob(e.actions).mean())
    torch.testing.assert_close(stats["entropy"], policy.entropy().mean())
    torch.testing.assert_close(stats["residual_loss"], advantage.square().mean())
    torch.testing.assert_close(advantage[0], e.rewards.sum(0) - e.values[0] - agent.residual(both)[0, :, 0])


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


@pytest.mark.parametrize("script", [hqca, cca])
def test_the_reward_model_is_moved_by_its_own_loss_alone_and_moves_nothing_else(script, build):
    agent, tasks, args = build(script, hindsight="surprise")
    stats = script.compute_loss(agent, script.rollout(agent, tasks), args)[2]
    for name in stats.keys() - {"variance_ratio"}:
        agent.zero_grad()
        stats[name].backward(retain_graph=True)
        moved = {key.split(".")[0] for key, weight in agent.named_parameters() if weight.grad is not None}
        models = {"reward_model", "error_model"}
        assert moved == models if name == "reward_loss" else moved.isdisjoint(models), name


def test_the_reward_model_finds_each_actions_mean_reward_under_skewed_noise(build):
    """A median would be −2 for the first action, and a mean weighted by each sample's own error lower than 0 too."""
    agent, _, _ = build(hqca, hindsight="surprise")
    actions, rewards = torch.tensor([[0, 0, 0, 0, 1]]), torch.tensor([[-2.0, -2, -2, 6, 1]])
    e = hqca.Episodes(torch.zeros(2, 5, 75), torch.ones(1, 5, 16), None, None, actions, rewards, torch.ones(1, 5))
    optimizer = torch.optim.Adam(agent.parameters(), 0.01)
    for _ in range(400):
        surprise, loss = agent.surprises(e, nn.functional.one_hot(actions, 4))
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()
    assert surprise[0].tolist() == pytest.approx([-2, -2, -2, 6, 0], abs=0.05)
    # error² / size + |error| / size + log size, where size is the mean absolute error
    assert loss[0, :4].mean().item() == pytest.approx(12 / 3 + 1 + math.log(3), abs=0.1)


def forecast(agent, reward):
    agent.reward_model = nn.Linear(16 + 150, 4)
    agent.reward_model.weight.data.zero_()
    agent.reward_model.bias.data.fill_(reward)


@pytest.mark.parametrize("hindsight", ["full", "surprise"])
def test_surprise_hindsight_is_blind_to_the_action_and_to_rewards_that_were_foreseen(hindsight, build):
    agent, tasks, args = build(hqca, hindsight=hindsight, gamma=1)
    e = hqca.rollout(agent, tasks)

    def baseline(episodes, reward):
        forecast(agent, reward)
        return episodes.rewards.sum(0) - hqca.compute_loss(agent, episodes, args)[1][0]

    for other in (baseline(e._replace(actions=3 - e.actions), 0), baseline(e._replace(rewards=e.rewards + 1), 1)):
        assert torch.allclose(baseline(e, 0), other, atol=2e-5, rtol=0) == (hindsight == "surprise")
    assert not torch.allclose(baseline(e, 0), baseline(e, 1), atol=2e-5, rtol=0) or hindsight == "full"


def test_cca_with_surprises_is_pg_on_the_foreseen_rewards(build):
    agent, tasks, args = build(cca, hindsight="surprise", gamma=0.9)
    e = cca.rollout(agent, tasks)
    forecast(agent, 0.5)
    _, advantage, stats = cca.compute_loss(agent, e, args)
    _, expected, plain = pg.compute_loss(agent, e._replace(rewards=torch.full((60, 8), 0.5)), args)
    torch.testing.assert_close((advantage, stats["value_loss"]), (expected, plain["value_loss"]))


@pytest.mark.parametrize(("script", "settings"), ESTIMATORS)
def test_padding_reaches_no_loss_statistic_or_gradient(script, settings, build):
    agent, tasks, args = build(script, env="CartPole-v1", reward_noise=1, **settings)
    e = script.rollout(agent, tasks)
    padding = ~e.mask
    assert padding.any() and not e.rewards[padding].any()
    junk = e._replace(
        states=e.states + 9 * padding.unsqueeze(-1),
        log_probs=e.log_probs - padding.unsqueeze(-1).float(),
        values=e.values + 9 * padding,
        actions=torch.where(padding, 1 - e.actions, e.actions),
    )
    torch.testing.assert_close(*(script.compute_loss(agent, x, args)[2] for x in (e, junk)))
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
