"""An OTLP collector on loopback, for both protocols."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.servers import wait_for


class Collector:
    def __init__(self, protocol):
        self.exports = []
        self.answering = threading.Event()
        self.answering.set()
        if protocol == "grpc":
            server = grpc.server(ThreadPoolExecutor(2))
            service.add_TraceServiceServicer_to_server(self, server)
            self.url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            server.start()
            self._stop = lambda: server.stop(0)
        else:
            server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
            server.collector = self
            self.url = f"http://127.0.0.1:{server.server_port}/v1/traces"
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            self._stop = lambda: (server.shutdown(), server.server_close())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._stop()

    def Export(self, request, _=None):
        self.exports.append(request)
        self.answering.wait(60)
        return messages.ExportTraceServiceResponse()

    @property
    def spans(self):
        groups = (group for export in self.exports for group in export.resource_spans)
        return [span for group in groups for scope in group.scope_spans for span in scope.spans]

    def span(self, request_id):
        def find():
            return [x for x in self.spans if attributes(x)["gen_ai.request.id"] == request_id]

        [span] = wait_for(find, 20, f"the span of {request_id}")
        return span


def attributes(owner):
    return {x.key: getattr(x.value, x.value.WhichOneof("value")) for x in owner.attributes}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v1/traces"
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.collector.Export(messages.ExportTraceServiceRequest.FromString(body))
        self.send_response(200)
        self.end_headers()
