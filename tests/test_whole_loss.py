"""Each script's whole loss against NumPy, written from the paper one step at a time, sharing only the weights."""

import numpy as np
import pytest
import torch
from scipy.special import expit, log_softmax, softmax

ARGS = {"gamma": 0.9, "pg_coef": 1.3, "ent_coef": 0.2, "explore_coef": 0.3, "explore_steps": 100, "vf_coef": 0.7}
ARGS |= {"kappa": 0.6, "quantile_coef": 0.4, "action_scale": 0.8, "num_quantiles": 4, "hindsight_coef": 0.9}
ARGS |= {"residual_coef": 0.5, "classifier_coef": 0.6, "independence_coef": 20, "reward_coef": 0.35}
ARGS |= {"fraction_coef": 1.7, "fraction_rate": 2, "fraction_ent_coef": 0.15}


def softplus(x):
    return np.logaddexp(0, x)


class Oracle:
    def __init__(self, agent, args):
        self.weights = {name: weight.double().numpy() for name, weight in agent.state_dict().items()}
        self.args = args
        self.share, self.regressed = 0, []  # the reward model's β, and the pairs that it is the slope of

    def mlp(self, name, x, output=True):
        layers = [key.removesuffix("weight") for key in self.weights if key.startswith(name) and "weight" in key]
        for layer in layers:
            x = self.weights[layer + "weight"] @ x + self.weights[layer + "bias"]
            x = x if output and layer == layers[-1] else np.maximum(x, 0)
        return x

    def lstm(self, name, inputs):
        w = {key: self.weights[f"{name}.{key}_l0"] for key in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")}
        h = c = np.zeros(self.args.hidden_size)
        for x in inputs:
            i, f, g, o = np.split(w["weight_ih"] @ x + w["bias_ih"] + w["weight_hh"] @ h + w["bias_hh"], 4)
            c = expit(f) * c + expit(i) * np.tanh(g)
            h = expit(o) * np.tanh(c)
        return h

    def hindsight(self, states, rewards, t):
        following = [*states[1:], 0 * states[0]]
        return self.lstm("backward_lstm", [np.r_[following[s], rewards[s]] for s in reversed(range(t, len(states)))])

    def shrunk(self, raw):
        return raw.mean(0) + self.args.action_scale * (raw - raw.mean(0))

    def quantiles(self, state, value):
        raw = self.shrunk(self.mlp("critic", state).reshape(-1, self.args.num_quantiles))
        heights = np.array([np.r_[0, np.cumsum(softplus(row[1:]))] for row in raw])
        return value + raw[:, :1] + heights - heights.mean(1, keepdims=True)

    def implicit_quantiles(self, state, value, levels):
        embedded = self.mlp("state_embedding", state, output=False)
        cosines = [self.mlp("level_embedding", np.cos(np.pi * level * np.arange(32)), output=False) for level in levels]
        return value + self.shrunk(np.array([self.mlp("critic", embedded * cosine) for cosine in cosines]).T)

    def regression(self, quantiles, levels, z):
        errors, kappa = z - quantiles, self.args.kappa
        huber = np.where(abs(errors) < kappa, errors**2 / 2, kappa * (abs(errors) - kappa / 2))
        return (abs(levels - (errors < 0)) * huber / kappa).sum()

    def errors(self, views, states, actions, rewards):
        moves = [np.r_[views[t], views[t + 1]] for t in range(len(states))]
        gates = 2 * expit(20 * np.r_[self.weights["gates.0"], self.weights["gates.1"]])
        predictions = []
        for t, move in enumerate(moves):
            x = gates * np.r_[3 * (t == len(moves) - 1), states[t], move, np.sin(self.mlp("phases", move))]
            for layer, factor in zip("02", np.split(self.mlp("factors", x), 2), strict=True):
                x = factor * self.mlp(f"reward_model.{layer}", x, output=False)
            predictions.append(self.mlp("reward_model.4", x)[actions[t]] / 10)
        return rewards - predictions

    def episode(self, name, views, actions, rewards):
        """Each step's losses, before their costs."""
        args, length = self.args, len(actions)
        inputs = [np.r_[self.mlp("encoder", views[t], output=False), rewards[t - 1] * (t > 0)] for t in range(length)]
        states = [self.lstm("lstm", inputs[: t + 1]) for t in range(length)]
        features = [self.mlp("torso", state, output=False) for state in states]
        values = np.array([*(self.mlp("value", x)[0] for x in features), 0])
        deltas = rewards + args.gamma * values[1:] - values[:-1]
        for t, (state, action) in enumerate(zip(states, actions, strict=True)):
            log_pi, value = log_softmax(self.mlp("policy", features[t])), values[t]
            pi, discounts = np.exp(log_pi), (args.gamma * args.gae_lambda) ** np.arange(length - t)
            baseline = value
            z = discounts @ rewards[t:] if args.gae_lambda == 1 else value + discounts @ deltas[t:]  # V plus GAE
            losses = {"value_loss": (z - value) ** 2, "entropy": -pi @ log_pi}
            if name == "pg_reward_model":
                errors = self.errors(views, states, actions, rewards)
                self.regressed.append((discounts @ errors[t:], z - value))
                z -= self.share * discounts @ errors[t:]
                losses |= {"value_loss": (z - value) ** 2, "reward_loss": errors[t] ** 2}
            if name == "cca":
                informed = np.r_[state, self.hindsight(states, rewards, t)]
                baseline = value + self.mlp("residual", informed)[0]
                log_h = log_softmax(log_pi + self.mlp("classifier", informed))
                losses["residual_loss"] = (z - baseline) ** 2
                losses["classifier_loss"] = -log_h[action]
                losses["independence_loss"] = log_h[action] - log_pi[action] + pi @ (log_pi - log_h)
            if name in ("drl", "qca", "hqca"):
                quantiles = self.quantiles(state, value)
                levels = (2 * np.arange(1, args.num_quantiles + 1) - 1) / (2 * args.num_quantiles)
                losses["quantile_loss"] = self.regression(quantiles[action], levels, z)
                baseline = pi @ quantiles.mean(1)
            if name == "fqca":
                gaps = softmax(args.fraction_rate * self.mlp("proposal", state))
                edges = np.r_[0, np.cumsum(gaps)]
                levels, inner = (edges[1:] + edges[:-1]) / 2, edges[1:-1]
                quantiles, at_inner = (self.implicit_quantiles(state, value, x) for x in (levels, inner))
                middle, edge = quantiles[action], at_inner[action]
                losses["quantile_loss"] = self.regression(middle, levels, z) + self.regression(edge, inner, z)
                slopes = 2 * edge - middle[1:] - middle[:-1]
                losses["fraction_loss"] = slopes @ inner + args.fraction_ent_coef * gaps @ np.log(gaps)
                quantiles = np.sort(quantiles)
            if name in ("qca", "hqca", "fqca"):
                level = np.interp(z, quantiles[action], levels)
                if name == "hqca":
                    judged = np.r_[state, np.eye(len(pi))[action], self.hindsight(states, rewards, t)]
                    log_p = log_softmax(self.mlp("tau_network", judged))
                    losses["hindsight_loss"] = -np.interp(level, levels, log_p)  # (1 − α) log P_I + α log P_{I+1}
                    level = np.exp(log_p) @ levels if args.hindsight_level == "mean" else levels[log_p.argmax()]
                baseline = pi @ [np.interp(level, levels, row) for row in quantiles]
            weight = args.gamma**t if args.discount_gradient else 1
            yield losses | {"policy_loss": -weight * (z - baseline) * log_pi[action]}


@pytest.mark.parametrize("settings", [{}, {"discount_gradient": True, "hindsight_level": "argmax", "gae_lambda": 0.6}])
@torch.no_grad()
def test_the_whole_loss_and_each_of_its_terms(script, settings, build):
    own = {name: value for name, value in (ARGS | settings).items() if hasattr(script.Args, name)}
    agent, tasks, args = build(script, env="my_tasks:Toy-v0", reward_noise=2, reward_scale=0.4, **own)
    agent.step.fill_(25)
    later_views, step = [], tasks.step
    tasks.step = lambda actions: later_views.append((result := step(actions))[0]) or result
    e = script.rollout(agent, tasks)
    views = [e.observations[0], *later_views]
    assert not e.mask.all()
    oracle, episodes = Oracle(agent, args), []
    for b, length in enumerate(e.mask.sum(0)):
        episode = torch.stack(views)[:, b].double(), e.actions[:length, b], e.rewards[:length, b].double()
        episodes.append([x.numpy() for x in episode])

    def all_steps():
        return [losses for episode in episodes for losses in oracle.episode(script.__name__, *episode)]

    steps = all_steps()
    if oracle.regressed:
        x, y = np.array(oracle.regressed).T
        oracle.share = np.linalg.lstsq(x[:, None], y)[0].clip(0, 1).item()
        steps = all_steps()
    expected = {name: np.mean([losses[name] for losses in steps]) for name in steps[0]}
    costs = {"policy_loss": 1.3, "value_loss": 0.7, "entropy": -(0.2 + 0.3 * 0.75)}
    total = sum((costs.get(name) or ARGS[name.replace("loss", "coef")]) * x for name, x in expected.items())

    loss, logs, _ = script.compute_loss(agent, e, args)
    assert {name: x.item() for name, x in logs.items() if name != "variance_ratio"} == pytest.approx(expected, rel=1e-4)
    assert loss.item() == pytest.approx(total, rel=1e-4)
