"""A small OpenAI-compatible server on loopback, with fault injection."""

import base64
import io
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import soundfile

API_KEY = "sk-not-a-real-key"
# The log-probability of a token that is not in `StubServer.top_logprobs`.
UNLISTED_LOGPROB = -50.0


class StubServer(ThreadingHTTPServer):
    """Returns a Yes margin of 1 for any audio, and of 3 for silence."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), StubHandler)
        self.arguments = {"base_url": f"http://127.0.0.1:{self.server_port}/v1", "model": "stub"}
        self.closed = threading.Event()
        self.model_id = "stub"
        # The status and body for /models, in place of a list with `model_id`.
        self.models_response = None
        # As in vLLM: the tokens that /tokenize has returned, whose indices are their ids. None if it has no /tokenize.
        self.vocabulary = None
        self.applies_token_ids = False
        # The response text, in which a word counts as a token, and the first token's top log-probabilities.
        self.response_text = "Yes, it is there all right."
        self.top_logprobs = {"Yes": -0.5, "No": -1.5, "Maybe": -0.1}
        self.reasoning_word_count = 0
        self.ignores_audio = False
        self.requires_streaming = False
        # Returns the message of a 400 response, or None.
        self.validate_request = lambda request: None
        # A fault is a status, a body, both, "slow", "hang", "disconnect" or None. Each request consumes one.
        self.faults = []
        self.faults_by_prompt = {}
        self.paths = []
        self.requests = []
        # (is_silent, prompt) for each accepted request.
        self.accepted_requests = []

    def emulate_vllm(self):
        self.models_response = 200, {"data": [{"id": "stub", "object": "model", "owned_by": "vllm"}]}
        self.vocabulary = []
        self.applies_token_ids = True


class StubHandler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send_body(self, status, body, content_type="application/json"):
        self.server.paths.append(self.path)
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def do_GET(self):
        models = {"data": [{"id": self.server.model_id, "object": "model"}]}
        self.send_body(*self.server.models_response or (200, models))

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.partition("?")[0].endswith("/tokenize"):
            return self.send_token_ids(request["prompt"])
        audio, *_, text = request["messages"][-1]["content"]
        prefix, _, data = audio["input_audio"]["data"].rpartition(",")
        server.requests.append(request)
        if message := server.validate_request(request):
            return self.send_body(400, {"error": {"message": message}})
        if server.applies_token_ids and len(request.get("logprob_token_ids", ())) > 128:
            return self.send_body(400, {"error": {"message": "logprob_token_ids is greater than max allowed: 128"}})
        if server.requires_streaming and not (request.get("stream") and prefix == "data:;base64"):
            return self.send_body(400, {"error": {"message": "This model only supports stream mode."}})
        is_silent = not server.ignores_audio and not soundfile.read(io.BytesIO(base64.b64decode(data)))[0].any()
        server.accepted_requests.append((is_silent, text["text"]))
        fault = server.faults.pop(0) if server.faults else server.faults_by_prompt.get(text["text"])
        if fault == "slow":
            return time.sleep(1)
        if fault == "hang":
            return server.closed.wait(30)
        if fault == "disconnect":  # in the middle of a stream
            self.send_response(200)
            self.send_header("Content-Length", "9999")
            self.end_headers()
            return self.wfile.write(encode_events({"delta": {"content": "There is no"}}))
        if isinstance(fault, int):
            return self.send_body(fault, {"error": {"message": f"rejected {self.headers['Authorization']}"}})
        if fault is not None:
            return self.send_body(*fault if isinstance(fault, tuple) else (200, fault))
        self.send_completion(request, is_silent)

    def send_token_ids(self, text):
        vocabulary = self.server.vocabulary
        if vocabulary is None:
            return self.send_body(404, {"detail": "Not Found"})
        if text not in vocabulary:
            vocabulary.append(text)
        self.send_body(200, {"count": 1, "tokens": [vocabulary.index(text)]})

    def select_logprobs(self, request):
        """With `logprob_token_ids`, vLLM returns the sampled token and those tokens, whatever `top_logprobs` is."""
        logprobs = self.server.top_logprobs
        tokens = sorted(logprobs, key=logprobs.get, reverse=True)
        if self.server.applies_token_ids and (token_ids := request.get("logprob_token_ids")):
            tokens = [tokens[0], *(self.server.vocabulary[token_id] for token_id in token_ids)]
        else:
            tokens = tokens[: request.get("top_logprobs", 0)]
        return {token: logprobs.get(token, UNLISTED_LOGPROB) for token in tokens}

    def send_completion(self, request, is_silent):
        top_logprobs = [
            {"token": token, "logprob": logprob - is_silent * 2 * (token == "No")}
            for token, logprob in self.select_logprobs(request).items()
        ]
        logprobs = None
        if self.server.top_logprobs and request.get("logprobs"):
            logprobs = {"content": [{"token": "Yes", "top_logprobs": top_logprobs}]}
        words = [*self.server.response_text.split(" "), *["Silence."] * is_silent]
        max_tokens = request.get("max_tokens") or request["max_completion_tokens"]
        choice = {"finish_reason": "length" if len(words) > max_tokens else "stop", "logprobs": logprobs}
        reasoning = " ".join(words[: self.server.reasoning_word_count])
        content = " ".join(words[self.server.reasoning_word_count : max_tokens])
        if not request.get("stream"):
            message = {"role": "assistant", "content": content or None, "reasoning_content": reasoning}
            return self.send_body(200, {"choices": [choice | {"message": message}]})
        events = encode_events(*({"delta": {"content": character}} for character in content), choice | {"delta": {}})
        self.send_body(200, events + b'data: {"choices": []}\n\ndata: [DONE]\n\n', "text/event-stream")


def encode_events(*choices):
    return "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices).encode()


def create_completion(content, finish_reason="stop"):
    return {"choices": [{"finish_reason": finish_reason, "message": {"content": content}}]}


def validate_like_dashscope(request):
    return None if 10 <= request["max_tokens"] <= 2048 else "Range of max_tokens should be [10, 2048]"


def validate_like_gemini(request):
    return "Logprobs is not enabled for this model" if "logprobs" in request else None


def validate_like_openai_reasoning(request):
    if "max_tokens" in request:
        return "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
    if request.get("temperature", 1) != 1:
        return "Unsupported value: 'temperature' does not support 0 with this model."
    if "logprobs" in request:
        return "Unsupported parameter: 'logprobs' is not supported with this model."
    if request["max_completion_tokens"] < 32:
        return "Could not finish the message because max_tokens or model output limit was reached."
    return None


@contextmanager
def run_stub_server():
    with StubServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closed.set()
            server.shutdown()
