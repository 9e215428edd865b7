"""Why a listing or a call has failed. The model and the client both get the message."""

from typing import Any, Literal

# This is JSON-RPC's code for an internal error.
INTERNAL_ERROR = -32603


class McpFailure(Exception):
    def __init__(
        self,
        message: str,
        kind: Literal["mcp_protocol_error", "mcp_tool_execution_error", "http_error"] = "mcp_protocol_error",
        code: int = INTERNAL_ERROR,
    ) -> None:
        super().__init__(message)
        self.message, self._kind, self._code = message, kind, code

    def as_error(self) -> dict[str, Any]:
        """Return the `error` of an `mcp_call` item."""
        if self._kind == "mcp_tool_execution_error":
            return {"type": self._kind, "content": self.message}
        return {"type": self._kind, "code": self._code, "message": self.message}
