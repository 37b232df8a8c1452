"""A loopback stand-in for a model provider that speaks OpenAI's chat protocol.

By default it plays a user who asks for help, and a judge that is always right: an item occurred if the agent's words or
calls hold the text between the item's «guillemets». Tests replace `user`, `judge` or `other` with a function from a
Request to text, to a message or findings as a dict, or to a Response.
"""

import json
import re
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Response:
    """Full control of one reply. With `drop` the connection closes unanswered; `drip` is seconds for each byte."""

    body: object = ""
    status: int = 200
    headers: dict = field(default_factory=dict)
    drop: bool = False
    drip: float = 0


def failure(status, message, code=None, **headers):
    named = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return Response({"error": {"message": message, "type": "error", "code": code}}, status, named)


def completion(content, finish_reason="stop", usage=(100, 10), **message):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": content, **message},
        "finish_reason": finish_reason,
    }
    body = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "stand-in", "choices": [choice]}
    if usage:
        body["usage"] = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
    return Response(body)


def finding(id_, occurred, quote=""):
    return {"id": id_, "reason": "as the transcript shows", "quote": quote, "occurred": occurred}


@dataclass
class Request:
    path: str
    headers: dict
    body: dict

    @property
    def text(self):
        return "\n".join(
            _texts([self.body.get(key) for key in ("system", "system_instruction", "messages", "contents")])
        )

    @property
    def role(self):
        return "judge" if "\nItems:\n" in self.text else "user" if "The chat so far:" in self.text else "other"

    @property
    def items(self):
        """What the judge is asked: each id with its description."""
        return dict(re.findall(r"^- (.+?): (.*)$", self.text.rpartition("\nItems:\n")[2], re.MULTILINE))

    @property
    def agent_lines(self):
        return [json.loads(line) for line in re.findall(r'^AGENT(?: CALL)?: (".*")$', self.text, re.MULTILINE)]

    @property
    def turns(self):
        """How many user messages the conversation has so far."""
        return len(re.findall(r"^(?:USER|User): ", self.text, re.MULTILINE))


def _texts(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        yield from _texts([value.get(key) for key in ("content", "parts", "text")])


def truthful(request):
    findings = []
    for id_, description in request.items.items():
        marked = re.search("«(.+?)»", description)
        occurred = bool(marked) and any(marked[1] in line for line in request.agent_lines)
        findings.append(finding(id_, occurred, marked[1] if occurred else ""))
    return {"findings": findings}


class StandIn:
    """The answers, whatever serves them."""

    def __init__(self, port):
        self.user = lambda request: f"Please help me ({request.turns + 1})."
        self.judge = truthful
        self.other = lambda request: "OK"
        self.requests = []
        self.url = f"http://127.0.0.1:{port}/v1"
        self.model = {"name": "stand-in", "base_url": self.url}

    def asked(self, role):
        return [request for request in self.requests if request.role == role]

    def answer(self, request):
        self.requests.append(request)
        reply = getattr(self, request.role)(request)
        if isinstance(reply, dict):
            is_message = reply.keys() & {"content", "tool_calls"}
            reply = completion(**{"content": None, **reply}) if is_message else json.dumps(reply)
        return reply if isinstance(reply, Response) else completion(reply)


class ModelServer(StandIn):
    def __init__(self, tls=None):
        self._http = _Server(("127.0.0.1", 0), _Handler)
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self._http.owner = self
        super().__init__(self._http.server_port)
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # a client that gave up, or was killed
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        raw = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if len(raw) < length:
            raise ConnectionError
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = self.server.owner.answer(Request(self.path, headers, json.loads(raw or "{}")))
        if reply.drop:
            self.close_connection = True
            return
        data = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        self.send_response(reply.status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        for part in (data[i : i + 1] for i in range(len(data))) if reply.drip else [data]:
            self.wfile.write(part)
            time.sleep(reply.drip)

    def do_GET(self):
        if not self.path.startswith("/api/"):  # Ollama's own routes
            return self.send_error(404)
        return self.do_POST()

    do_CONNECT = do_POST  # as a proxy, which can only refuse

    def log_message(self, *arguments):
        pass
