"""A text-only OpenAI-compatible server on loopback, whose replies come from a function of the prompt."""

import json
import re

from stub_server import StubHandler, create_completion


def get_quoted_response(prompt):
    return json.loads(re.search(r'^Response: (".*")$', prompt, re.MULTILINE)[1])


def compare_with_reference(prompt):
    reference = re.search("^Reference answer: (.*)$", prompt, re.MULTILINE)[1]
    return f"I compared them.\nVerdict: {'correct' if reference in get_quoted_response(prompt) else 'incorrect'}"


class JudgeHandler(StubHandler):
    """The server's `create_reply` returns the text, a whole completion or an HTTP status."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request["messages"][-1]["content"][-1]["text"]
        self.server.headers = str(self.headers)
        if "A dog barks." in prompt:  # the test request
            return self.send_body(200, create_completion("yes"))
        self.server.requests.append(prompt)
        reply = self.server.create_reply(prompt)
        if isinstance(reply, int):
            return self.send_body(reply, {"error": {"message": "failed"}})
        self.send_body(200, create_completion(reply) if isinstance(reply, str) else reply)
