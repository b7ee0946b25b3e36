"""A scripted model on loopback. Each turn it calls the next tool of its script, and then it stops.

It speaks the streaming APIs of Anthropic, OpenAI (both) and Gemini. A step is a pattern for a
tool's name, and the arguments. The turn is the number of tool results in the request, so a host's
side requests, which offer no tools, do not disturb it.
"""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Anthropic:
    def tools(self, request):
        return [tool["name"] for tool in request.get("tools", []) if not tool.get("defer_loading")]

    def results(self, request):
        contents = (m["content"] for m in request["messages"] if isinstance(m["content"], list))
        return [p["content"] for parts in contents for p in parts if p["type"] == "tool_result"]

    def events(self, turn, tool, arguments):
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {
            "id": f"m{turn}",
            "role": "assistant",
            "model": "m",
            "content": [],
            "usage": usage,
        }
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
        if tool:
            block = {"type": "tool_use", "id": f"toolu_{turn}", "name": tool, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        yield {"type": "message_start", "message": {"type": "message", **message}}
        yield {"type": "content_block_start", "index": 0, "content_block": block}
        yield {"type": "content_block_delta", "index": 0, "delta": delta}
        yield {"type": "content_block_stop", "index": 0}
        ending = {"stop_reason": "tool_use" if tool else "end_turn"}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}


class Responses:
    """A tool inside a namespace is named NAMESPACE/TOOL."""

    def tools(self, request):
        offered = [tool for tool in request.get("tools", []) if "name" in tool]
        inner = [f"{t['name']}/{each['name']}" for t in offered for each in t.get("tools", [])]
        return [tool["name"] for tool in offered] + inner

    def results(self, request):
        return [item["output"] for item in request["input"] if "output" in item]

    def events(self, turn, tool, arguments):
        text = [{"type": "output_text", "text": "Done."}]
        item = {"type": "message", "role": "assistant", "id": f"m{turn}", "content": text}
        if tool:
            namespace, _, name = tool.rpartition("/")
            item = {"call_id": f"c{turn}", "name": name, "namespace": namespace or None}
            if isinstance(arguments, str):
                item |= {"type": "custom_tool_call", "input": arguments}
            else:
                item |= {"type": "function_call", "arguments": json.dumps(arguments)}
        yield {"type": "response.created", "response": {"id": f"r{turn}"}}
        yield {"type": "response.output_item.done", "item": item}
        yield {"type": "response.completed", "response": {"id": f"r{turn}"}}


class ChatCompletions:
    def tools(self, request):
        return [tool[tool["type"]]["name"] for tool in request.get("tools", [])]

    def results(self, request):
        return [m["content"] for m in request["messages"] if m["role"] == "tool"]

    def events(self, turn, tool, arguments):
        function = {"name": tool, "arguments": json.dumps(arguments)}
        call = {"index": 0, "id": f"c{turn}", "type": "function", "function": function}
        delta = {"tool_calls": [call]} if tool else {"content": "Done."}
        chunk = {"id": f"r{turn}", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        yield {**chunk, "choices": [{"index": 0, "delta": {"role": "assistant", **delta}}]}
        ending = {"index": 0, "delta": {}, "finish_reason": "tool_calls" if tool else "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        yield {**chunk, "choices": [ending], "usage": usage}
        yield "[DONE]"


class Gemini:
    def tools(self, request):
        groups = (tool.get("functionDeclarations", []) for tool in request.get("tools", []))
        return [function["name"] for group in groups for function in group]

    def results(self, request):
        parts = (part for content in request["contents"] for part in content["parts"])
        return [
            part["functionResponse"]["response"] for part in parts if "functionResponse" in part
        ]

    def events(self, turn, tool, arguments):
        part = {"functionCall": {"name": tool, "args": arguments}} if tool else {"text": "Done."}
        content = {"role": "model", "parts": [part]}
        yield {"candidates": [{"content": content, "finishReason": "STOP"}]}


APIS = {
    "/messages": Anthropic(),
    "/responses": Responses(),
    "/chat/completions": ChatCompletions(),
    ":streamGenerateContent": Gemini(),
}


class ScriptedModel(ThreadingHTTPServer):
    def __init__(self, port, steps):
        super().__init__(("127.0.0.1", port), _Turn)
        self.steps = steps
        # What the host offered, and what it said of each step so far.
        self.tools, self.results = [], []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Turn(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        path = self.path.partition("?")[0]
        api = next((api for ending, api in APIS.items() if path.endswith(ending)), None)
        if api is None:
            return self.send_error(404)
        model, tools, results = self.server, api.tools(request), api.results(request)
        tool = arguments = None
        if tools:
            model.tools, model.results = tools, [json.dumps(result) for result in results]
            if len(results) < len(model.steps):
                pattern, arguments = model.steps[len(results)]
                # A model can also call a tool that it was not offered.
                tool = next((name for name in tools if re.fullmatch(pattern, name)), pattern)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in api.events(len(results), tool, arguments):
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = event if isinstance(event, str) else json.dumps(event)
            self.wfile.write(f"{name}data: {data}\n\n".encode())
        return None

    def log_message(self, *_):
        pass
