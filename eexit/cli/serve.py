"""`eexit serve` and `eexit push`: a finished run or an export, for others to use."""

import sys

from eexit.cli.parsing import Parser
from eexit.serving.http import LOOPBACK, PORT, ServerSettings, create_app, serve
from eexit.serving.http.settings import API_KEY
from eexit.serving.predictor import load


def serve_command(args: list[str]) -> None:
    description = f"Answer HTTP requests. If {API_KEY} is set, they must send it as a bearer token."
    parser = Parser(prog="eexit serve", description=description)
    parser.add_argument("run", help="A run's or an export's folder, or hf://owner/name.")
    parser.add_argument("--host", default=LOOPBACK, help="The address to listen on, such as 0.0.0.0.")
    parser.add_argument("--port", type=int, default=PORT, help="0 takes a free one.")
    parser.add_argument("--engine", type=str | None, help="One that the run calibrated; by default eager.")
    parser.add_argument("--device", default="auto", help="Where the model runs, such as cpu or cuda:1.")
    parser.add_argument("--threads", type=int, default=0, help="CPU threads; by default one for each core.")
    parser.add_class_arguments(ServerSettings)
    options = parser.parse_args(args)
    settings = ServerSettings(**{name: options[name] for name in ServerSettings.option_names()})
    predictor = load(options.run, engine=options.engine, device=options.device, threads=options.threads)
    serve(create_app(predictor, settings), options.host, options.port)


def push_command(args: list[str]) -> None:
    from eexit.run.sharing import push

    parser = Parser(prog="eexit push", description="Upload a run or an export, with a model card.")
    parser.add_argument("run", help="A run's or an export's folder.")
    parser.add_argument("address", help="hf://owner/name")
    parser.add_argument("--public", action="store_true", help="Make a new repository public, not private.")
    parser.add_argument("--examples", action="store_true", help="Keep your example rows and test prompts.")
    parser.add_argument(
        "--evidence",
        action="store_true",
        help="Add the logits and the hashes of rows, which serving never reads.",
    )
    options = parser.parse_args(args)
    url = push(
        options.run,
        options.address,
        public=options.public,
        examples=options.examples,
        evidence=options.evidence,
    )
    print(f"Pushed to {url}", file=sys.stderr)
