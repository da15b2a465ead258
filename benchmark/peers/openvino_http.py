"""openvino_http.py GGUF PORT: OpenVINO GenAI's continuous batching, with the HTTP that the workloads need."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue

import openvino_genai


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    jobs: SimpleQueue = SimpleQueue()  # of a request's body, and the queue for its reply


class Routes(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()

    def do_POST(self) -> None:
        reply: SimpleQueue = SimpleQueue()
        Server.jobs.put((json.loads(self.rfile.read(int(self.headers["Content-Length"]))), reply))
        content = json.dumps(reply.get()).encode()
        self.do_GET()
        self.wfile.write(content)


def main(model: str, port: int) -> None:
    config = openvino_genai.SchedulerConfig()
    config.cache_size, config.max_num_batched_tokens, config.enable_prefix_caching = 4, 512, True
    pipeline = openvino_genai.ContinuousBatchingPipeline(model, config, "CPU")
    tokenizer = pipeline.get_tokenizer()
    threading.Thread(target=Server(("127.0.0.1", port), Routes).serve_forever, daemon=True).start()

    active, admitted = [], 0
    while True:
        if not active or not Server.jobs.empty():
            body, reply = Server.jobs.get()
            limit = openvino_genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True)
            admitted += 1
            active.append(
                (pipeline.add_request(admitted, tokenizer.encode(body["prompt"]).input_ids, limit), reply)
            )
            continue
        pipeline.step()
        for job in [job for job in active if job[0].get_status() != openvino_genai.GenerationStatus.RUNNING]:
            active.remove(job)
            handle, reply = job
            ids = handle.read_all()[0].generated_ids
            reply.put(
                {"choices": [{"text": tokenizer.decode(ids)}], "usage": {"completion_tokens": len(ids)}}
            )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
