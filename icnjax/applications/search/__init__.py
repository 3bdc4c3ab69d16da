"""Architecture search by reinforcement learning: Zoph and Le (2016)."""

from icnjax.applications.search.loop import search

__all__ = ["search"]
