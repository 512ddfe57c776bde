"""Stands in for vLLM's command line, on loopback. It needs only the standard library.

`serve` streams completions as vLLM's API does. STAND_IN_FAULTS, such as "triton=crash", makes a
back end misbehave, and every process is noted in the file that STAND_IN_PIDS names.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

RATES = {"default": 100.0, "triton": 80.0, "moe": 110.0, "moe_bf12": 120.0}
DEAF = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); signal.pause()"


def flag(name, default=None):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path in ("/health", "/backend") else 404)
        self.end_headers()
        self.wfile.write(flag("--moe-backend", "default").encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200 if self.path == "/v1/completions" else 404)
        self.end_headers()
        if count := body.get("max_tokens"):
            usage = {"prompt_tokens": len(body["prompt"].split()), "completion_tokens": count}
            for chunk in [{"choices": [{"text": " t1"}]}] * count + [{"usage": usage}]:
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")


def fault(backend):
    faults = dict(pair.split("=") for pair in os.environ.get("STAND_IN_FAULTS", "").split())
    return faults.get(backend)


def serve():
    backend, pids = flag("--moe-backend", "default"), Path(os.environ["STAND_IN_PIDS"])
    engine = subprocess.Popen([sys.executable, "-S", "-c", DEAF])  # Only SIGKILL stops it.
    with pids.open("a") as file:
        print(os.getpid(), engine.pid, file=file)
    if fault(backend) == "crowded" and not (tried := pids.with_name("tried")).exists():
        tried.touch()
        sys.exit("torch.OutOfMemoryError: CUDA out of memory.")
    if fault(backend) == "crash":
        print("\x1b[0;36m(EngineCore)\x1b[0m ImportError: no FlashInfer | here")
        sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
    if fault(backend) == "hang":
        time.sleep(600)
    print(f"  moe       |    2 | {'Moe' if 'moe' in backend else 'Triton'}Experts | model.layers")
    print("Model loading took 1.5 GiB memory and 2 seconds\nGPU KV cache size: 1,024 tokens, ")
    if folder := os.environ.get("VLLM_TUNED_CONFIG_FOLDER"):
        print(f"Using configuration from {folder}/E=4.json for MoE layer.")
    ThreadingHTTPServer((flag("--host"), int(flag("--port"))), Handler).serve_forever()


def bench():
    with closing(HTTPConnection(flag("--host"), int(flag("--port")))) as connection:
        connection.request("GET", "/backend")
        backend = connection.getresponse().read().decode()
    completed = int(flag("--num-prompts")) - (fault(backend) == "drop")
    rate = RATES[backend] * int(flag("--max-concurrency")) * (1 + int(flag("--seed")) / 10)
    found = {
        f"{statistic}_{latency}_ms": 1000 / rate
        for statistic in ("mean", "median", "p99")
        for latency in ("ttft", "tpot", "itl")
    }
    found |= {f"{kind}_throughput": rate for kind in ("output", "request", "total_token")}
    found["completed"] = completed
    found["total_output_tokens"] = completed * int(flag("--random-output-len"))
    Path(flag("--result-dir"), flag("--result-filename")).write_text(json.dumps(found))


if __name__ == "__main__" and "--help" not in sys.argv:
    {"serve": serve, "bench": bench}[sys.argv[1]]()
