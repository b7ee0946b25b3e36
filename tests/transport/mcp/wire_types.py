"""Checks every message that the server sends against the official SDK's wire types."""

from mcp_types import _v2025_11_25, _v2026_07_28, methods

MODERN = "2026-07-28"
LEGACY = "2025-11-25"
PREFIX = "io.modelcontextprotocol/"


def each(message):
    return message if isinstance(message, list) else [message]


class Conversation:
    """One connection or one HTTP request. A reply is checked as the result of its request."""

    def __init__(self):
        self._requests = {}
        self._version = LEGACY

    def client_sent(self, messages):
        for message in each(messages):
            if isinstance(message, dict) and "method" in message and "id" in message:
                self._version = MODERN if f"'{PREFIX}protocolVersion'" in str(message) else LEGACY
                self._requests.setdefault(str(message["id"]), []).append(
                    (message["method"], self._version)
                )

    def server_sent(self, messages):
        for message in each(messages):
            types = _v2026_07_28 if self._version == MODERN else _v2025_11_25
            assert message["jsonrpc"] == "2.0"
            assert message.get("id", "left out") is not None
            if "error" in message:
                types.JSONRPCErrorResponse.model_validate(message)
            elif "result" in message:
                method, version = self._requests[str(message["id"])][-1]
                methods.validate_server_result(method, version, message["result"])
                assert ("resultType" in message["result"]) == (version == MODERN)
            elif "id" in message:
                methods.parse_server_request(message["method"], LEGACY, message["params"])
            else:
                methods.parse_server_notification(
                    message["method"], self._version, message["params"]
                )
