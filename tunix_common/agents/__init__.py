"""Agents: each turns observations into chat messages, and the model's replies into actions."""

from tunix_common.agents.base import ConversationAgentBase, ModelAgent
from tunix_common.agents.records import Action, Step, Trajectory, last_reply
from tunix_common.agents.tool import ToolAgent

__all__ = [
    "Action",
    "ConversationAgentBase",
    "ModelAgent",
    "Step",
    "ToolAgent",
    "Trajectory",
    "last_reply",
]
