"""The closed sets of words that settings, policy and events share. Stored, so never renamed."""

from typing import Literal

Mode = Literal["inspect", "confirm", "trusted"]
# A stage's class, from the mildest to the strictest.
Kind = Literal["read", "long", "project", "write", "network", "never"]
Verdict = Literal["run", "ask", "block"]
Risk = Literal["low", "medium", "high", "blocked"]
SandboxLevel = Literal["full", "partial", "none"]
SandboxBackend = Literal["bubblewrap", "landlock", "seatbelt", "none"]
SandboxChoice = Literal["auto", "required", "off", "bubblewrap", "landlock", "seatbelt"]
ApprovalChannel = Literal["cli", "console", "elicitation", "http-elicitation", "tool"]
# How a request or an answer arrived. `grant` is a remembered approval.
Channel = Literal[
    "cli", "console", "elicitation", "http-elicitation", "tool", "stdio", "http", "grant"
]
# The values of ALLOW_NETWORK that limit commands to some hosts.
NetworkLimit = Literal["listed", "ask"]
# What became of a connection. `unreachable` was allowed, but failed. The rest are refusals.
ConnectionResult = Literal[
    "connected", "unreachable", "not_listed", "denied", "unanswered", "local_address", "no_network"
]
# What a run can stop to ask a person about.
QuestionTopic = Literal["connection", "input"]
OutputStream = Literal["stdout", "stderr"]
