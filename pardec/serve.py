"""Serves a model at OpenAI's completions and chat endpoints. It needs `pip install "pardec[serve]"`.

python -m pardec.serve --model HuggingFaceTB/SmolLM2-360M-Instruct
python -m pardec.serve --draft runs/eagle --strategy eagle --strategy autoregressive --port 8080
"""

import ipaddress
import os
import socket

from absl import flags

from pardec.cli import model_flags
from pardec.cli.command import run_command
from pardec.cli.terminal import tell
from pardec.errors import UsageError
from pardec.evaluation.bench.line_up import at_hand
from pardec.runtime.registry import usual_strategy
from pardec.serving.scheduler import Scheduler

FLAGS = flags.FLAGS
flags.adopt_module_key_flags(model_flags)
flags.DEFINE_multi_string(
    "strategy",
    [],
    "A strategy that requests may name; the first is their default. By default, all that suit the model.",
)
flags.DEFINE_string("host", "127.0.0.1", "The address to listen on.")
flags.DEFINE_integer("port", 8000, "The port to listen on; 0 takes a free one.", lower_bound=0, upper_bound=65535)
flags.DEFINE_string("api_key", None, "The key that clients must send. By default PARDEC_API_KEY, or none.")
flags.DEFINE_integer("batch_size", 8, "The number of rows that are decoded together.", lower_bound=1, upper_bound=4096)
flags.DEFINE_integer("max_rows", 256, "The most rows that may run or wait. More are refused.", lower_bound=1)
flags.DEFINE_integer(
    "max_body_bytes", 1 << 20, "The size in bytes of the largest request body that is accepted.", lower_bound=1
)


def main(_plugins: list[str]) -> None:
    try:
        import uvicorn

        from pardec.serving.app import Server
    except ModuleNotFoundError as error:
        raise UsageError(f'The server needs {error.name}. Run pip install "pardec[serve]".') from None
    if FLAGS.mesh or FLAGS.coordinator:
        raise UsageError("The server runs on one device. Leave out --mesh and --coordinator.")
    listener = listen(FLAGS.host, FLAGS.port)
    model = model_flags.open_model()
    if model.masking.source == "audio":
        raise UsageError("The server takes only text, and this model hears sound. Use pardec.decode.")
    spellings = FLAGS.strategy or [usual_strategy(model.masking, model.heads), *at_hand(model)]
    strategies = {spelling: model.strategy(spelling) for spelling in spellings}
    model_flags.match_heads(model, strategies.values())
    _ = model.engine

    api_key = FLAGS.api_key or os.environ.get("PARDEC_API_KEY")
    address, port = listener.getsockname()[:2]
    is_loopback = ipaddress.ip_address(address).is_loopback
    if not (is_loopback or api_key):
        tell("Anyone who reaches this machine can use the server. Set PARDEC_API_KEY to require a key.")
    name = f"[{address}]" if ":" in address else address
    scheduler = Scheduler(model, FLAGS.batch_size, FLAGS.max_rows)
    server = Server(model, strategies, scheduler, FLAGS.max_body_bytes, api_key)
    # On loopback, any other host name comes from a web page that has pointed its own name here.
    app = server.app(["localhost", name, FLAGS.host] if is_loopback and not api_key else ["*"])
    tell(f"Serving {model.name} at http://{name}:{port}/v1")
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)).run([listener])


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}:{port} ({error.strerror}). Name another --host or --port.") from None


if __name__ == "__main__":
    run_command(model_flags.with_plugins(main))
