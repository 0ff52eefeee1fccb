"""A stand-in for the W&B service on the loopback interface. It keeps what it is sent."""

import gzip
import json
import re
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ENTITY = "team"


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = defaultdict(
            lambda: {"config": {}, "summary": {}, "history": [], "state": "running", "starts": 0}
        )
        self.views = {}
        self.files = {}

    def stream(self, identifier, body):
        run, files = self.runs[identifier], body.get("files") or {}
        run["history"] += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        for line in files.get("wandb-summary.json", {}).get("content", []):
            run["summary"] = json.loads(line)
        if body.get("complete"):
            run["state"] = "failed" if body.get("exitcode") else "finished"
            run["starts"] += 1
        return {}

    def bucket(self, identifier):
        run = self.runs[identifier]
        return {
            "id": identifier,
            "name": identifier,
            "displayName": identifier,
            "state": run["state"],
            "config": json.dumps(run["config"]),
            "summaryMetrics": json.dumps(run["summary"]),
            "historyLineCount": len(run["history"]),
            "historyTail": json.dumps([json.dumps(line) for line in run["history"][-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": '{"t": 1}',
            "project": {"id": "p", "name": "bench", "entity": {"id": "e", "name": ENTITY}},
        }

    def answer(self, operation, variables):
        name = variables.get("name")
        if operation == "UpsertBucket":
            name = name or variables["id"]
            if variables.get("config"):
                self.runs[name]["config"] = json.loads(variables["config"])
            return {"upsertBucket": {"bucket": self.bucket(name), "inserted": True}}
        if operation == "RunResumeStatus":
            return {"model": {"id": "p", "bucket": self.bucket(name) if name in self.runs else None}}
        if operation == "Runs":
            state = json.loads(variables["filters"])["state"]
            edges = [
                {"node": self.bucket(key), "cursor": key}
                for key, run in self.runs.items()
                if run["state"] == state
            ]
            page = {"edges": edges, "pageInfo": {"hasNextPage": False, "endCursor": None}}
            return {"project": {"runCount": len(edges), "readOnly": False, "runs": page}}
        if operation == "CreateRunFiles":
            prefix = f"{self.url}/files/{variables['run']}"
            files = [{"name": file, "uploadUrl": f"{prefix}/{file}"} for file in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if operation == "CreateArtifact":
            return {"createArtifact": {"artifact": {"id": "a", "state": "COMMITTED", "artifactSequence": {}}}}
        if operation == "UpsertView2":
            self.views[name] = {"id": name, "name": name} | {
                key: variables[key] for key in ("displayName", "spec")
            }
            return {"upsertView": {"view": self.views[name], "inserted": True}}
        if operation == "View":
            found = [{"node": view} for key, view in self.views.items() if key == variables["viewName"]]
            return {"project": {"allViews": {"edges": found}}}
        if operation == "ArtifactType":
            return {"project": None}
        return {"viewer": {"id": "u", "entity": ENTITY, "username": ENTITY, "teams": {"edges": []}}}


class Handler(BaseHTTPRequestHandler):
    def body(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(content) if self.headers.get("Content-Encoding") == "gzip" else content

    def reply(self, content):
        text = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def do_POST(self):
        body = json.loads(self.body())
        if self.path.endswith("/file_stream"):
            self.reply(self.server.stream(self.path.split("/")[-2], body))
        else:
            operation = re.search(r"(?:query|mutation)\s*(\w*)", body["query"])[1]
            self.reply({"data": self.server.answer(operation, body.get("variables") or {})})

    def do_PUT(self):
        self.server.files[self.path.removeprefix("/files/")] = self.body()
        self.reply({})

    def log_message(self, *_):
        pass
