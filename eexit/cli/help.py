"""What `--help` prints: each command's usual options, with an example. It imports no library.

`--help-all` prints the parser's own list. A test checks these flags and defaults against that.
"""

SPEEDUP = """\
usage: eexit speedup MODEL DATA --out RUN [options]

Add exits to a trained classifier, and certify that they give its labels. The rows need no labels.

  eexit speedup my-org/sentiment logs.csv --agreement 0.99 --out runs/fast

  MODEL                      A text or image classifier: a hub name, a timm name or a folder.
  DATA                       Inputs like those that you will serve, which the model was not trained on:
                             a table, a text file, a folder of images or a hub data set.
  --out RUN                  The folder to write. An unfinished run in it is resumed.

The promise
  --agreement SHARE          The label is your model's on this share of rows. 0.99 unless you give another
                             promise, and that needs about 1,700 distinct inputs.
  --classes [A,B]            Make that promise for each of these labels too.
  --max_accuracy_loss SHARE  Promise instead to lose at most this much accuracy. It needs labels.
  --delta CHANCE             The chance that the promise is false (default: 0.05).

The data
  --data.text_columns NAME   The column of texts, or [FIRST,SECOND] for pairs. Usual names are found.
  --data.calibration FILE    Fresh rows to calibrate on, if the model was trained on DATA.
  --data.test FILE           Fresh rows to measure on.
  --data.repeats KIND        traffic if repeated inputs are real traffic, or copies (default: unknown).
  --data.on_error skip       Leave out unreadable rows, and count them.

The run
  --choose_by time           Choose the exits by their time on this machine (default: flops).
  --model.pooling fixed      Train linear heads only, which is quicker.
  --config ddp               Use every GPU. Also: wandb, or a YAML file of options.
  --details                  Show every figure in the progress bar and the closing table.
"""

FIT = """\
usage: eexit fit --model.backbone MODEL --data.path DATA --out RUN [options]

Attach exits to a model, train them on labelled rows, calibrate once, and write a run with a certificate.

  eexit fit --model.backbone sentence-transformers/all-MiniLM-L12-v2 --data.path tickets.csv \\
    --max_error 0.05 --out runs/tickets

  --model.backbone MODEL     A hub name, a timm name or a folder.
  --data.path DATA           Labelled rows: a table, a folder of images or a hub data set.
  --out RUN                  The folder to write. An unfinished run in it is resumed.

The promise: give one
  --max_error SHARE          At most this share of the answered rows is wrong. The rest go to a person.
  --alpha SHARE              The set of labels misses the true one on at most this share (default: 0.1).

For sets
  --budget N                 Stop at the first set of at most this many labels (default: 1).
  --method auto              Search for the cheapest predictor (default: pathwise).
  --max_set_size N           The mean set size that the search may not pass.

The data
  --data.text_columns NAME   The column of texts, or [FIRST,SECOND] for pairs. Usual names are found.
  --data.label_column NAME   The column of labels. Usual names are found.
  --data.cluster_column NAME The customer, patient or document that ties rows together.
  --data.on_error skip       Leave out unlabelled or unreadable rows, and count them.

Training
  --training.regime NAME     frozen trains the heads alone, and is the default for a pretrained model.
                             lora and joint train the model too.
  --trainer.max_epochs N     Passes over the train rows (default: 10).
  --training.batch_size N    Rows a step (default: 64).
  --model.exits [4,8,12]     The blocks that get an exit; by default all.
  --model.max_length N       Tokens kept of each text.
  --config NAME              A YAML file of options, or a recipe: ddp for every GPU, wandb for tracking.
  --task language_model      Give a language model next-token exits, for `eexit generate`.
  --details                  Show every figure in the progress bar and the closing table.
"""

PREDICT = """\
usage: eexit predict RUN FILE [options]

Answer each row of a file, in its order. Each answer is a line of JSON, unless you give --out.

  eexit predict runs/tickets new.csv --keep id --out answers.csv

  RUN                        A run, an export, or hf://owner/name.
  FILE                       A table, a text file, an image, a folder of images, or - for standard input.
  --out FILE                 Write a .csv, .jsonl or .parquet file.
  --keep COLUMN              Copy columns beside the answers, such as id or id,date.
  --text_columns NAME        The column of texts, if it is not the run's own.
  --on_error skip            Give a bad row a line with its error, and go on (default: stop).
  --budget N                 For sets: stop at the first one of at most this many labels.
  --monitor                  Warn if the inputs drift from the calibration rows.
  --batch_size N             Rows that run together (default: 32).
  --device NAME              Where the model runs, such as cpu or cuda:1 (default: auto).
"""

EXPORT = """\
usage: eexit export RUN --out FOLDER [options]

Write a run as ONNX graphs that need no torch. The export is calibrated again, and has its own certificate.

  eexit export runs/tickets --int8 --out exports/tickets

  RUN                        The run folder.
  --out FOLDER               A new folder.
  --int8                     Compute the blocks' linear layers in int8, which is faster on a CPU.
  --data.path DATA           Where the run's data is now, if it has moved.
"""

SERVE = """\
usage: eexit serve RUN [options]

Answer HTTP requests. Open /docs for the routes. If EEXIT_API_KEY is set, requests must send it.

  eexit serve exports/tickets --port 8000

  RUN                        A run, an export, or hf://owner/name.
  --port N                   The port to listen on (default: 8000).
  --host ADDRESS             The address to listen on, such as 0.0.0.0 (default: 127.0.0.1).
  --unanswered_label NAME    What leads a row that is handed to a person (default: UNANSWERED).
  --audit SHARE              For a run of speedup: also send this share of rows through the full model.
  --batch_size N             Rows that run together (default: 32).
  --device NAME              Where the model runs, such as cpu or cuda:1 (default: auto).
"""

PUSH = """\
usage: eexit push RUN hf://OWNER/NAME [options]

Upload a run or an export to the Hugging Face Hub, with a model card from its certificate.

  eexit push exports/tickets hf://my-org/tickets

  --public                   Make a new repository public. It is otherwise private.
  --examples                 Keep the report's examples, which are rows of your data.
"""

EVALUATE = """\
usage: eexit evaluate RUN [options]

Measure a run or an export on its test rows, or on other data. Nothing is written.

  eexit evaluate runs/tickets --data.path march.csv

  RUN                        A run or an export.
  --data.path DATA           Other rows to measure on. They need labels, except for a run of speedup.
  --data.strange FILE        Rows that are out of scope, to see how many are caught.
  --budget N                 For sets: stop at the first one of at most this many labels.
  --json                     Print every metric as JSON.
  --device NAME              Where the model runs, such as cpu or cuda:1 (default: auto).
"""

BENCH = """\
usage: eexit bench RUN [options]

Time a run beside the stock model and plain int8, on the same rows.

  eexit bench exports/tickets --batch_size '[1,32]'

  RUN                        A run or an export.
  --batch_size N             One size or a list; by default 1 and 32.
  --engine NAME              One or a list of eager, eager-bf16, graphs, graphs-bf16, onnx and onnx-int8.
  --rows N                   Rows timed at each batch size.
  --threads N                CPU threads; by default one for each core.
  --json                     Print every figure as JSON.
"""

CERTIFY = """\
usage: eexit certify RUN --data.path DATA --out NEW [options]
       eexit certify --logits FILE.npz --out NEW [options]

Calibrate a run again on fresh rows, or certify any multi-exit model from its logits. Nothing is trained.

  eexit certify runs/tickets --data.path march.csv --out runs/tickets-march

  RUN                        The run to calibrate again. It keeps the settings that no flag changes.
  --data.path DATA           The fresh rows.
  --data.test DATA           Rows to measure the new run on.
  --logits FILE.npz          In place of a run: logits [rows, exits, labels] and labels, by role.
  --out NEW                  The folder to write.
  --agreement SHARE          Promise the label of your own model on this share of rows.
  --max_error SHARE          Promise that at most this share of the answered rows is wrong.
  --alpha SHARE              Promise that the set misses the true label on at most this share.
  --engines [eager-bf16]     Calibrate these engines too. With no data, on the run's own rows.
  --details                  Show every figure in the closing table.
"""

GENERATE = """\
usage: eexit generate RUN PROMPT [options]

Continue a prompt with a run of `eexit fit --task language_model`.

  eexit generate runs/gpt2 "The harbour was built in"

  RUN                        The run folder.
  PROMPT                     The text to continue, or - for standard input.
  --mode NAME                exact gives the full model's text, and adaptive may differ by a certified
                             amount (default: exact).
  --max_new_tokens N         The most tokens to add; by default the calibrated length.
  --temperature T            Sample at this temperature. Decoding is otherwise greedy.
  --from_file                PROMPT names a table, or a file with a prompt on each line.
  --json                     Print one line of JSON for each prompt.
"""

BOUND = """\
usage: eexit bound RUN --out NEW [options]

Prove a PAC-Bayes bound on the error from the train rows of a run with a frozen backbone.

  eexit bound runs/tickets --out runs/tickets-bound

  RUN                        A run of `eexit fit`. Its data must still be where it was.
  --out NEW                  The folder to write. The new run has heads of its own.
  --bound.prior_share SHARE  The train rows that fit the prior. The others give the bound (default: 0.5).
  --delta CHANCE             The chance that the bound is false.
  --details                  Show every figure in the closing table.
"""

STUDY = """\
usage: eexit study --config NAME --out FOLDER [options]

Compare methods over models, seeds and draws of the rows, and write tables, plots and one page.

  eexit study --config paper1_simulation --out runs/simulation

  --config NAME              A YAML file, or a shipped study such as paper1_simulation or paper2_small.
  --out FOLDER               The folder of results. A study in it resumes.
  --data_folder FOLDER       Where the data sets lie.
  --studies [A,B]            Run only these studies.
  --seeds [0,1]              In place of the config's.
  --workers N                Processes that measure (default: 1).
"""


PAGES = (SPEEDUP, FIT, PREDICT, EXPORT, SERVE, PUSH, EVALUATE, BENCH, CERTIFY, GENERATE, BOUND, STUDY)


def short_help(command: str) -> str:
    page = next(page for page in PAGES if page.startswith(f"usage: eexit {command} "))
    return f"{page}\n`eexit {command} --help-all` lists every option."
