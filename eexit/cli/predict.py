"""`eexit predict`."""

import logging
from itertools import tee

from eexit.cli.parsing import policy_of, run_parser
from eexit.cli.rows import Answering, add_reading
from eexit.dispatch import load
from eexit.errors import EexitError


def main(args: list[str]) -> None:
    parser = run_parser("predict", "Print one line of JSON for each row, in input order.")
    parser.add_argument("file", type=str, help="A table, a text file, an image, a folder of images, or -.")
    add_reading(parser)
    parser.add_argument(
        "--monitor", action="store_true", help="Warn if the inputs drift from the calibration rows."
    )
    parser.add_argument("--window", type=int | None, help="Rows read ahead; by default 64 batches.")
    parser.add_argument("--max_wait", type=float | None, help="Seconds that a row may wait for its window.")
    options = parser.parse_args(args)
    loaded = load(options.run, engine=options.engine, device=options.device)
    predictor = getattr(loaded, "predictor", loaded)  # A language model also generates.
    if options.monitor and not hasattr(predictor, "monitor"):
        raise EexitError("An export does not take --monitor. Use the run that it was made from.")
    answering = Answering(options.file, predictor.columns, options)
    inputs, groups = tee(answering.rows())
    predictions = predictor.stream(
        (row.input for row in inputs),
        batch_size=options.batch_size,
        window=options.window,
        max_wait=options.max_wait,
        groups=(row.group for row in groups),
        monitor=predictor.monitor() if options.monitor else None,
        on_error=answering.on_error,
        **policy_of(options),
    )
    try:
        answering.print_all(predictions)
    finally:
        if predictor.truncated:
            logging.getLogger("eexit").warning(
                "%d input texts were cut to the model's length.", predictor.truncated
            )
