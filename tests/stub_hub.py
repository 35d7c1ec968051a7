"""A loopback server for the part of the Hub's API that `datasets` uses. It serves the directories ROOT/OWNER/NAME."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from tad_eval.benchmarks.audiocaps import AUDIO_REVISION as COMMIT


class HubRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send_content(self, status, body, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), "X_Repo_Commit": COMMIT, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def handle_request(self):
        if self.path == "/":
            return self.send_content(200, {})
        route = r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?"
        name, action, path = re.fullmatch(route, unquote(urlsplit(self.path).path)).groups()
        directory = self.server.root / name
        files = {str(file.relative_to(directory)): file.read_bytes() for file in directory.rglob("*") if file.is_file()}
        entries = [
            {"type": "file", "path": file, "rfilename": file, "size": len(blob), "oid": hashlib.sha1(blob).hexdigest()}
            for file, blob in files.items()
        ]
        if action in (None, "revision"):
            self.send_content(200, {"id": name, "sha": COMMIT, "siblings": entries})
        elif action == "paths-info":
            requested_paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self.send_content(200, [entry for entry in entries if entry["path"] in requested_paths])
        elif action == "tree" and (directory / path).is_dir():
            is_recursive = "recursive=true" in self.path.lower()
            children = (directory / path).glob("**/*" if is_recursive else "*")
            paths = {str(child.relative_to(directory)) for child in children}
            listing = [{"type": "directory", "path": child, "oid": COMMIT} for child in paths - files.keys()]
            self.send_content(200, listing + [entry for entry in entries if entry["path"] in paths])
        elif action == "resolve" and path in files:
            start, end = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
            content = files[path][int(start) : int(end) + 1 if end else None]
            self.send_content(
                206 if "Range" in self.headers else 200, content, ETag=hashlib.sha1(files[path]).hexdigest()
            )
        else:
            self.send_content(404, {"error": "no such file"}, X_Error_Code="EntryNotFound")

    do_GET = do_HEAD = do_POST = handle_request


@contextmanager
def serve_hub(root):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.root = root
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
