"""A loopback stand-in for the part of Cloud Storage's JSON API that gcsfs uses."""

import collections
import http.server
import json
import re
import time
import urllib.parse


class Bucket(http.server.ThreadingHTTPServer):
    """One bucket, `b`. While `down`, it refuses everything. `writes` has each object's times."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.writes = {}, collections.defaultdict(list)
        self.down, self.created = False, []


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket, name = re.search(r"/b(?:/([^/]+))?(?:/o/?(.*))?", url.path).groups()
        name, objects = urllib.parse.unquote(name or ""), self.server.objects
        if self.server.down:
            return self.reply(418)  # Not one that gcsfs retries for a minute.
        if bucket is None:
            self.server.created.append(body)
        if bucket != "b":
            return self.reply(404)
        source, copies, target = name.partition("/rewriteTo/b/b/o/")
        if copies:
            objects[target] = objects[source]
            return self.reply(200, {"done": True})
        if query.get("uploadType") == "resumable":
            target = urllib.parse.quote(json.loads(body)["name"], safe="")
            place = f"http://127.0.0.1:{self.server.server_port}/upload/b/b/o/{target}"
            return self.reply(200, {}, Location=place)
        if query.get("uploadType") == "multipart":
            _, head, content, _ = body.split(body.split(b"\n", 1)[0])
            name = json.loads(head.split(b"\n\n", 1)[1])["name"]
            body = content.split(b"\n\n", 1)[1][:-1]
        if self.command in ("POST", "PUT"):
            objects[name] = body
            self.server.writes[name].append(time.monotonic())
        if not name:
            return self.reply(200, self.listing(query) if "/o" in url.path else {"name": "b"})
        if name not in objects:
            return self.reply(404)
        if self.command == "DELETE":
            del objects[name]
            return self.reply(200, {})
        if query.get("alt") != "media":
            return self.reply(200, self.describe(name))
        first, last = re.findall(r"(\d*)-(\d*)", self.headers.get("Range", "-"))[0]
        self.reply(200, objects[name][int(first or 0) : int(last) + 1 if last else None])

    do_GET = do_POST = do_PUT = do_DELETE = handle_any

    def listing(self, query):
        prefix = query.get("prefix", "")
        names = sorted(name for name in list(self.server.objects) if name.startswith(prefix))
        deep = [n for n in names if query.get("delimiter") and "/" in n[len(prefix) :]]
        folders = {prefix + name[len(prefix) :].split("/")[0] + "/" for name in deep}
        items = [self.describe(name) for name in names if name not in deep]
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def describe(self, name):
        size = str(len(self.server.objects[name]))
        return {"kind": "storage#object", "bucket": "b", "name": name, "size": size}

    def reply(self, code, content=None, **headers):
        content = {"error": {"code": code, "message": "Refused"}} if content is None else content
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(code)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
