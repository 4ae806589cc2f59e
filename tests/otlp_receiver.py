"""An OTLP/HTTP receiver on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class Receiver(HTTPServer):
    """Keeps each request's body and headers. After `capacity` requests, it refuses the rest."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.headers, self.capacity = [], [], 1_000
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()

    @property
    def requests(self):
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service

        return [*map(service.ExportTraceServiceRequest.FromString, self.bodies)]

    @property
    def spans(self):
        scopes = (e for each in self.requests for r in each.resource_spans for e in r.scope_spans)
        return [span for scope in scopes for span in scope.spans]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if accepted := self.path == "/v1/traces" and len(server.bodies) < server.capacity:
            server.bodies.append(body)
            server.headers.append(self.headers)
        self.send_response(200 if accepted else 401)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
