"""Registers MinAtar's tasks, which importing that package does not: --env benchmark.minatar_ids:MinAtar/Breakout-v1."""

from minatar.gym import register_envs

register_envs()
