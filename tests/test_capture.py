"""What a CUDA graph needs of an iteration, checked without a GPU."""

import contextlib
import inspect
import re
import sys
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from conftest import train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import envs
import hqca


class Trace(TorchDispatchMode):
    """Every operator with its shapes and constants, and the device of every tensor that it touches."""

    def __init__(self):
        super().__init__()
        self.calls, self.devices = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.namespace != "profiler":  # the optimiser's markers
            self.calls.append((func, tree_map(lambda x: x.shape if torch.is_tensor(x) else x, (args, kwargs))))
        self.devices |= {x.device.type for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x)}
        return result


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("hvktd", {"max_grad_norm": 1}),
        ("rktd", {"hindsight_level": "argmax"}),
        ("combinatorial", {}),
        ("my_tasks:Corridor", {"reward_noise": 1}),
    ],
)
def test_an_iteration_stays_on_the_device_and_repeats_exactly(script, build, env, settings, monkeypatch):
    """The meta device holds no data, so a read back to the host or a data-dependent shape raises."""
    monkeypatch.setattr(envs.Combinatorial, "horizon", 3)
    monkeypatch.setattr("other_envs.Normalized.play_at_random", lambda _: None)  # set-up, which may read a tensor
    short = ("phases=1,1,1",) if env.endswith("ktd") else ()
    own = {name: value for name, value in settings.items() if hasattr(script.Args, name)}
    agent, tasks, args = build(script, torch.device("meta"), env=env, env_kwargs=short, **own)
    optimizer = script.make_optimizer(agent, args)
    iteration = partial(script.update, agent, tasks, optimizer, args)
    optimizer.param_groups[0] |= {"capturable": True, "foreach": True}  # RMSprop as it runs on CUDA
    monkeypatch.setattr(sys.modules["torch.optim.rmsprop"], "_get_capturable_supported_devices", lambda: ["meta"])
    iteration()
    traces = [Trace(), Trace()]
    for trace in traces:
        with trace:
            iteration()
    assert traces[0].devices == {"meta"}  # a CPU tensor would be a copy from the host, frozen into the graph
    assert traces[0].calls == traces[1].calls and len(traces[0].calls) > 300
    reads = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh")
    assert not [func for func, _ in traces[0].calls if func.name().removeprefix("aten::").startswith(reads)]


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_the_optimiser_is_capturable_on_cuda_and_only_there_and_does_not_warn_of_it(build, name, recwarn):
    agent, _, args = build(hqca, optimizer=name)
    assert not hqca.make_optimizer(agent, args).defaults["capturable"]
    on_cuda = mock.Mock(parameters=agent.parameters, step=mock.Mock(is_cuda=True))
    assert hqca.make_optimizer(on_cuda, args).defaults["capturable"]
    (message,) = re.findall(r'"(This instance was .*capturable=True.*)"', inspect.getsource(torch.optim.Optimizer))
    warnings.warn(message, stacklevel=1)
    assert not recwarn


def test_an_iteration_updates_all_that_lasts_in_place_and_hands_out_no_autograd_graph(build):
    agent, tasks, args = build(hqca, env="my_tasks:Corridor")
    optimizer = hqca.make_optimizer(agent, args)
    addresses = []
    for _ in range(2):
        assert not any(value.requires_grad for value in hqca.update(agent, tasks, optimizer, args).values())
        kept = [
            *agent.parameters(),
            *tree_leaves(list(optimizer.state.values())),
            *filter(torch.is_tensor, tree_leaves(tasks.state_dict())),
        ]
        addresses.append([tensor.data_ptr() for tensor in kept])
    assert addresses[0] == addresses[1]


def test_each_result_is_one_training_step_whether_run_or_replayed(monkeypatch):
    events = []

    @contextlib.contextmanager
    def capturing(graph, stream):
        yield
        events[-1] = "record"

    cuda = mock.MagicMock(graph=capturing)
    cuda.CUDAGraph().replay = lambda: events.append("replay")
    monkeypatch.setattr(torch, "cuda", cuda)
    results = hqca.repeat(lambda: events.append("run"), capture=True)
    for _ in range(5):
        next(results)
        events.append("|")
    assert " ".join(events) == "run | run | run | record replay | replay |"


def test_training_closes_its_graph_before_it_ends_even_if_the_caller_keeps_the_error(monkeypatch):
    """A graph that was left to the garbage collector could be destroyed during the next run's capture."""
    closed = []

    def repeat(work, capture):
        try:
            yield work() | {"loss": torch.tensor(torch.nan)}
        finally:
            closed.append(True)

    monkeypatch.setattr(hqca, "repeat", repeat)
    with pytest.raises(hqca.RunError) as kept:
        train(hqca)
    assert closed and kept.traceback
