"""Convert --tools, --agent and TRL's environment classes to episode generators. This runs in the host process."""

from functools import partial

from plainrl.environments.protocol import AdapterOptions, EpisodeFactory
from plainrl.environments.tool_loop import run_tool_episode
from plainrl.environments.tools import load_tool_sources
from plainrl.environments.trl_environment import TrlEnvironment


def load_adapter(options: AdapterOptions) -> EpisodeFactory:
    """Import and validate the user's code. The returned function runs in each episode's process."""
    if options.agent:
        from plainrl.environments.agent import load_agent, run_agent_episode  # aiohttp is a slow import

        return partial(run_agent_episode, load_agent(options.agent), options.tool_timeout / 2)
    tool_sources = load_tool_sources(options.tools)
    if options.environment:
        return TrlEnvironment(options.environment, tool_sources, options.rewards, options.has_dataset).run_episode
    return partial(run_tool_episode, tool_sources)
