"""The HTTP server's options, and its limits on requests."""

from dataclasses import dataclass, field
from typing import Any

# Each is well above what real clients send. docs/server.md lists them.
MAX_HEAD_BYTES = 2**18  # a request's line and headers
MAX_JSON_VALUES = 4_000_000  # in one body
MAX_JSON_CONTAINERS = 500_000  # arrays and objects in one body
MAX_MESSAGES = 16_384
MAX_TOOLS = 1024
MAX_CHOICES = 128  # n
MAX_SEQUENCES = 2048  # prompts times n, in one request
MAX_PROMPT_TOKENS = 4_000_000  # over all of one request's sequences
MAX_TOKENIZE_CHARACTERS = 4_000_000
MAX_DETOKENIZE_BYTES = 32 * 2**20  # of the text that /detokenize returns


@dataclass(frozen=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: list[str] = field(default_factory=list)  # responses give the first
    api_key: list[str] = field(default_factory=list, repr=False)
    root_path: str = ""
    allowed_origins: list[str] = field(default_factory=lambda: ["*"])
    allowed_methods: list[str] = field(default_factory=lambda: ["*"])
    allowed_headers: list[str] = field(default_factory=lambda: ["*"])
    allow_credentials: bool = False
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    api_server_count: int | None = None  # the processes that serve HTTP; None follows the replicas

    tool_call_parser: str | None = None  # None picks one from the model
    reasoning_parser: str | None = None
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    exclude_tools_when_tool_choice_none: bool = False
    return_tokens_as_token_ids: bool = False
    enable_force_include_usage: bool = False
    enable_tokenizer_info_endpoint: bool = False
    disable_fastapi_docs: bool = False
    sse_keep_alive_interval: float = 0.0  # seconds; 0 sends no comments

    max_body_bytes: int = 32 * 2**20
    max_buffered_bytes: int = 2**30  # of open requests' prompts and unsent output; half for one
    max_stored_response_bytes: int = 256 * 2**20  # of /v1/responses; 0 stores none
    max_queued_sequences: int = 8192  # beyond those that can run at once
    stall_timeout: float = 300.0  # seconds that a client may neither send its body nor read
    shutdown_timeout: float = 25.0  # under the 30 s that Kubernetes waits before it kills

    log_level: str | None = None  # None leaves it to NIBBLE_LOGGING_LEVEL
    uvicorn_log_level: str = "info"
    disable_uvicorn_access_log: bool = False
    disable_access_log_for_endpoints: list[str] = field(default_factory=list)
    enable_log_requests: bool = False
    enable_log_outputs: bool = False
    enable_log_deltas: bool = True
    max_log_len: int | None = None  # characters or token ids of a prompt or an output
    disable_log_stats: bool = False
    log_stats_interval: float = 10.0
    otlp_traces_endpoint: str | None = None
