"""What an agent acts in: the base class, three bundled environments and two adapters."""

from evograft.environments.base import Environment, replayed, tool
from evograft.environments.browser import Browser, Website
from evograft.environments.crafting import Crafting
from evograft.environments.gym import Gym
from evograft.environments.shop import Shop

__all__ = ["Browser", "Crafting", "Environment", "Gym", "Shop", "Website", "replayed", "tool"]
