"""A loopback stand-in for the Hugging Face dataset viewer's `/rows` API."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class RowsServer:
    """Serves `rows` for any data set, config and split: `with RowsServer(rows) as server`.

    `faults` are (status, headers, body) replies, given first and once each. `requests` records
    each request's query and headers.
    """

    def __init__(self, rows, *, faults=(), features=(), partial=False, largest_page=100, cut=()):
        self.rows = rows
        self.faults = list(faults)
        self.features = list(features)
        self.partial = partial
        self.largest_page = largest_page
        self.cut = list(cut)
        self.requests = []

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.stand_in = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def reply(self, path, query):
        if self.faults:
            return self.faults.pop(0)
        if path != "/rows":
            return 404, {}, {"error": "Not found."}
        offset, length = int(query.get("offset", 0)), int(query.get("length", 100))
        if not {"dataset", "config", "split"} <= query.keys() or length > 100:
            return 422, {"X-Error-Code": "InvalidParameter"}, {"error": "Bad parameters."}
        if length > self.largest_page:
            return 500, {"X-Error-Code": "TooBigContentError"}, {"error": "Too big."}
        page = {
            "features": self.features,
            "rows": [
                {"row_idx": index, "row": row, "truncated_cells": self.cut}
                for index, row in enumerate(self.rows[offset : offset + length], offset)
            ],
            "num_rows_total": len(self.rows),
            "partial": self.partial,
        }
        return 200, {}, page


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlsplit(self.path)
        query = dict(parse_qsl(address.query))
        self.server.stand_in.requests.append((query, self.headers))
        status, headers, body = self.server.stand_in.reply(address.path, query)
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass
