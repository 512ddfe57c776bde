"""Stands in for vLLM's and SGLang's programs, on loopback. It needs only the standard library.

Its server streams tokens as their APIs do. STAND_IN_FAULTS, such as "triton=crash", makes a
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

RATES = {"default": 100.0, "triton": 80.0, "moe": 110.0, "moe_bf12": 120.0, "humming": 88.0}
PACKED = {"moe_bf12": "bf12", "moe_fp7": "fp7"}
DEAF = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); signal.pause()"


def flag(name, default=None):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default


def own_backend():
    return flag("--moe-backend") or flag("--moe-runner-backend", "default")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path in ("/health", "/backend", "/v1/models") else 404)
        self.end_headers()
        self.wfile.write(own_backend().encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200 if self.path in ("/v1/completions", "/generate") else 404)
        self.end_headers()
        if self.path == "/generate":
            for count in range(1, body["sampling_params"]["max_new_tokens"] + 1):
                usage = {"prompt_tokens": len(body["input_ids"]), "completion_tokens": count}
                chunk = {"text": " t1" * count, "meta_info": usage}
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")
        elif count := body.get("max_tokens"):
            usage = {"prompt_tokens": len(body["prompt"].split()), "completion_tokens": count}
            for chunk in [{"choices": [{"text": " t1"}]}] * count + [{"usage": usage}]:
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")


def fault(backend):
    faults = dict(pair.split("=") for pair in os.environ.get("STAND_IN_FAULTS", "").split())
    return faults.get(backend)


def serve():
    backend, pids = own_backend(), Path(os.environ["STAND_IN_PIDS"])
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
    gib = 1.25 if backend in PACKED else 1.5
    if sys.argv[1] == "serve":
        print(f"  moe       |    2 | {'Moe' if 'moe' in backend else 'Triton'}Experts | layers")
        print(f"Model loading took {gib} GiB memory and 2 s\nGPU KV cache size: 1,024 tokens, ")
    else:
        print(f"mode=serve loaded {gib} GiB of weights\nmode=serve found experts on triton")
        print(
            "max_total_num_tokens=1024, " + "mode=serve drew random weights" * (not fault(backend))
        )
    if fault(backend) == "decline":
        print(f"--moe-backend {backend} leaves experts to vLLM's own choice: LoRA.")
    elif "moe" in backend:
        print(
            f"moe compiled 3 {PACKED.get(backend, 'bf16')} kernels, with tiles from the cost model"
        )
    if backend == "moe" and os.environ.get("MOE_FUSED_ROUTER") != "0":
        print("moe routes up to 64 tokens")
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
    total = "total" if flag("--output-file") else "total_token"
    found |= {f"{kind}_throughput": rate for kind in ("output", "request", total)}
    found["completed"] = completed
    found["total_output_tokens"] = completed * int(flag("--random-output-len"))
    path = flag("--output-file") or Path(flag("--result-dir"), flag("--result-filename"))
    Path(path).write_text(json.dumps(found))


if __name__ == "__main__" and "--help" not in sys.argv:
    bench() if flag("--num-prompts") else serve()
