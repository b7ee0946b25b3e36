"""JSON-RPC as MCP uses it: bytes to messages and back, for every protocol version."""

from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType, field

MODERN = "2026-07-28"
# Newest first. Versions are dates, so they compare as text.
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
VERSIONS = (MODERN, *LEGACY)
FIRST_WITH_FORMS = "2025-06-18"
# Also the version to assume of a legacy client that names none.
ONLY_WITH_BATCHES = "2025-03-26"
META_PREFIX = "io.modelcontextprotocol/"

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
LEGACY_RESOURCE_NOT_FOUND = -32002
HEADER_MISMATCH = -32020
UNSUPPORTED_VERSION = -32022

# What decoding raises for bad syntax, bad UTF-8 and nesting without end.
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

Id = int | str
Json = dict[str, Any]

encode = msgspec.json.Encoder().encode


class RpcError(Exception):
    def __init__(
        self, code: int, message: str, data: Json | None = None, *, request_id: Id | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.data = data
        self.request_id = request_id


class ClientInfo(Struct, gc=False):
    name: str = ""
    version: str = ""

    def actor(self) -> str:
        return f"{self.name} {self.version}".strip()


class Capabilities(Struct, gc=False):
    elicitation: Json | None = None

    def has_forms(self) -> bool:
        modes = self.elicitation
        return modes is not None and ("form" in modes or "url" not in modes)


class Meta(Struct, gc=False):
    version: str | None = field(default=None, name=f"{META_PREFIX}protocolVersion")
    capabilities: Capabilities | None = field(default=None, name=f"{META_PREFIX}clientCapabilities")
    client: ClientInfo | None = field(default=None, name=f"{META_PREFIX}clientInfo")
    progress_token: Id | float | None = field(default=None, name="progressToken")
    # Codex names its own session here. Another client may mean something else, of any type.
    session_id: object = field(default=None, name="sessionId")


class Params(Struct, rename="camel", gc=False):
    """The parameters of every method that we serve, so that one pass decodes any of them."""

    meta: Meta | None = field(default=None, name="_meta")
    name: str | None = None
    arguments: Raw = Raw(b"{}")
    uri: str | None = None
    cursor: str | None = None
    input_responses: dict[str, Raw] | None = None
    request_state: str | None = None
    request_id: Id | None = None
    protocol_version: str | None = None
    capabilities: Capabilities | None = None
    client_info: ClientInfo | None = None


class RpcRequest(Struct, gc=False):
    """A notification, if it has no id."""

    id: Id | None
    method: str
    params: Params

    def is_modern(self) -> bool:
        meta = self.params.meta
        if meta and (meta.version is not None or meta.capabilities is not None):
            return True
        return self.method == "server/discover"


class Response(Struct, gc=False):
    """A client's answer to a request of ours. `result` is empty if the answer is an error."""

    id: Id | None
    result: Raw


Message = RpcRequest | Response


class _RpcFields(Struct, gc=False):
    jsonrpc: Any = None
    id: Id | UnsetType | None = UNSET
    method: Any = None
    params: Raw = Raw(b"null")
    result: Raw = Raw()
    error: Raw = Raw()


_decode_envelope = msgspec.json.Decoder(_RpcFields | list[Raw]).decode
_decode_params = msgspec.json.Decoder(Params | None).decode


def parse(data: bytes | bytearray | Raw) -> Message | list[Raw]:
    """One message, or the members of a batch. Raises RpcError."""
    try:
        try:
            envelope = _decode_envelope(data)
        except msgspec.ValidationError as error:
            # The decoder stops at the first fault, and broken JSON further on outranks it.
            msgspec.json.decode(data, type=Raw)
            raise RpcError(INVALID_REQUEST, f"This is not a JSON-RPC message: {error}.") from None
    except UNREADABLE as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise RpcError(PARSE_ERROR, f"The message cannot be read as JSON: {cause}.") from None
    return envelope if isinstance(envelope, list) else _message(envelope)


def _message(envelope: _RpcFields) -> Message:
    request_id = None if envelope.id is UNSET else envelope.id
    if envelope.method is None and (envelope.result or envelope.error):
        return Response(request_id, envelope.result)
    if envelope.jsonrpc != "2.0" or not isinstance(envelope.method, str) or envelope.id is None:
        raise RpcError(
            INVALID_REQUEST,
            'A request needs "jsonrpc": "2.0", a method, and an id that is a string or an integer.',
            request_id=request_id,
        )
    try:
        params = _decode_params(envelope.params)
    except UNREADABLE as error:
        if request_id is not None:
            message = f"The params are not valid: {error}."
            raise RpcError(INVALID_PARAMS, message, request_id=request_id) from None
        # A notification gets no reply, not even an error.
        params = None
    return RpcRequest(request_id, envelope.method, params or Params())


def modern_meta(request: RpcRequest) -> Meta:
    meta = request.params.meta
    if meta is None or meta.version is None or meta.capabilities is None:
        raise RpcError(
            INVALID_PARAMS,
            f"params._meta needs {META_PREFIX}protocolVersion and {META_PREFIX}clientCapabilities.",
        )
    return meta


def unsupported_version(requested: str) -> RpcError:
    supported = [version for version in VERSIONS if version != requested]
    return RpcError(
        UNSUPPORTED_VERSION,
        f"Protocol version {requested[:40]!r} cannot be used here. Use {MODERN} in _meta, or "
        f"initialize with one of {', '.join(LEGACY)}.",
        {"supported": supported, "requested": requested},
    )


def result_message(request_id: Id, result: Json) -> bytes:
    return encode({"jsonrpc": "2.0", "id": request_id, "result": result})


def error_message(request_id: Id | None, error: RpcError) -> bytes:
    body: Json = {"code": error.code, "message": str(error)}
    if error.data:
        body["data"] = error.data
    # Unlike plain JSON-RPC, MCP's schema has no null id: one that is unknown is left out.
    known = {} if request_id is None else {"id": request_id}
    return encode({"jsonrpc": "2.0", **known, "error": body})


def request_message(method: str, params: Json, request_id: Id | None = None) -> bytes:
    known = {} if request_id is None else {"id": request_id}
    return encode({"jsonrpc": "2.0", **known, "method": method, "params": params})
