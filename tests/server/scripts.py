"""What the scripted checkpoints say, a token an item, and what a client should make of it."""

HI = [{"role": "user", "content": "Hello"}]

GREETING = ["hm", "m?", "</think>", "ok ", b"\xf0\x9f", b"\xa6", b"\x80", " 好", " END", " bye"]
THOUGHT, ANSWER = "hmm?", "ok 🦀 好 END bye"

RAMBLE = ["round ", "and ", "around "]

TWO_CALLS = [
    *["I need", " two.", "</think>", "On it.", "<tool_call>", "write<arg_", "key>code</arg_key>"],
    *["<arg_value>  ", "  pass", "\n</arg_", "value><arg_key>n</arg_key>", "<arg_value>10"],
    *["</arg_value><arg_key>tags</arg_key><arg_value>[]</arg_value>", "<arg_key>id</arg_key>"],
    *["<arg_value>10</arg_value>", "</tool_call>", "<tool_call>", "status", "</tool_call>"],
]
AFTER_CALLS = ["It worked.", "</think>", "Done."]
CALLS = [("write", {"code": "    pass\n", "n": 10, "tags": [], "id": "10"}), ("status", {})]
INSIDE_FIRST_ARGUMENT = 6  # tokens, with thinking off

PARAMETERS = {
    "write": {
        "type": "object",
        "properties": {
            "code": {"type": "string"},
            "n": {"type": "integer"},
            "tags": {"type": "array"},
            "id": {"type": "string"},
        },
    },
    "status": {"type": "object", "properties": {}},
}
RESPONSES_TOOLS = [{"type": "function", "name": n, "parameters": p} for n, p in PARAMETERS.items()]
MESSAGES_TOOLS = [{"name": name, "input_schema": schema} for name, schema in PARAMETERS.items()]
CHAT_TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in PARAMETERS.items()
]

VERDICT = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}

# The least that each route which generates will accept.
BODIES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hello", "max_tokens": None},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HI},
}
