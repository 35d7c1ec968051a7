"""The argument parser of the `tad-eval` command."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path


def _parse_list(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _parse_integers(text: str) -> list[int]:
    if not all(map(str.isdecimal, parts := _parse_list(text))):
        raise ArgumentTypeError(f"{text!r} is not a list of integers, such as 1,2,3")
    return list(map(int, parts))


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not an integer of at least 1")
    return int(text)


def create_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="tad-eval", description="Measure and reduce hallucination in audio-language models.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, *parents: ArgumentParser) -> ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=summary, parents=parents)

    task_args, model_args, method_args = (ArgumentParser(add_help=False) for _ in range(3))
    key_values: dict = {"nargs": "+", "action": "extend", "default": [], "metavar": "KEY=VALUE"}
    task_args.add_argument(
        "--metadata", **key_values, help="task options, such as questions=FILE, prompt=aad or clips=50"
    )
    task_args.add_argument("--include_path", metavar="DIR", help="a directory with your own task files")
    model_args.add_argument(
        "--model_args", **key_values, help="model options, such as dtype=float32 or method_file=FILE"
    )
    method_args.add_argument("--methods", type=_parse_list, help="default: default,aad:0.5,aad:1,tad:0.5,tad:1")
    model_help = (
        "a Hub id or directory, or FILE.py:FUNCTION, optionally followed by ,KEY=VALUE; "
        "or base_url=URL,model=NAME for a server"
    )

    compare = add_command(
        "compare", "run several models and methods in one pass, and report", task_args, model_args, method_args
    )
    compare.add_argument("--model", action="append", required=True, help=f"{model_help}; may be repeated")
    compare.add_argument("--tasks", type=_parse_list, help="default: tad_paper, or audio_yesno with --questions")
    list_kwargs: dict = {"type": _parse_list, "action": "extend", "default": []}
    compare.add_argument("--prompts", **list_kwargs, help="built-in prompts or template files; each is run")
    compare.add_argument("--questions", **list_kwargs, metavar="FILES", help="question files of your own; each is run")
    compare.add_argument(
        "--perturbations", **list_kwargs, help="changes to the audio, such as none,snr:10,FILE.py:FUNCTION; each is run"
    )
    compare.add_argument("--output", type=Path, required=True, metavar="DIR")
    compare.add_argument("--gen_kwargs", **key_values, help="such as stop_at_answer=false")
    compare.add_argument(
        "--limit", type=float, help="only the first rows of each task; for a pilot use --metadata clips=N"
    )
    compare.add_argument("--log_samples", action="store_true", help="also write lm_eval's samples files")

    compare.add_argument("--system_instruction", metavar="TEXT", help="a system turn before every question")
    compare.add_argument("--num_fewshot", type=int, metavar="N", help="examples before every question, with audio")
    compare.add_argument(
        "--seeds", type=_parse_integers, default=[], help="for sampling, examples and perturbations; each is run"
    )

    reproduce = add_command(
        "reproduce", "run the TAD paper's tables, and print each figure beside the published one", model_args
    )
    reproduce.add_argument("--output", type=Path, required=True, metavar="DIR")
    reproduce.add_argument(
        "--model", action="append", help="one of the paper's two checkpoints, or a local copy of it; default: both"
    )
    reproduce.add_argument("--methods", type=_parse_list, help="default: the paper's six; avs takes the longest")
    reproduce.add_argument("--metadata", **key_values, help="task options, such as clips=50 for a pilot")

    tasks = add_command("tasks", "list the tasks, or check task files without a model", task_args)
    tasks.add_argument("names", nargs="*", metavar="TASK", help="to check; default: all under --include_path")

    check = add_command("check", "load a model, and check that the fast engine gives its results", model_args)
    check.add_argument("model", help="a Hub id or directory")

    ask = add_command("ask", "ask one question about one clip, with each method", model_args, method_args)
    ask.add_argument("clip", type=Path)
    ask.add_argument("question")
    ask.add_argument("--model", required=True, help=model_help)
    ask.add_argument("--prompt", default="paper", help="paper, aad, one_word, none or a template file")

    score = add_command("score", "score responses that another program generated", task_args)
    score.add_argument("responses", type=Path, help="CSV or JSON lines with entry_id and response")
    score.add_argument("--task", required=True)
    score.add_argument("--response_column", metavar="NAME", help="the column to score; default: response")
    score.add_argument("--name", required=True, help="the model's name on the leaderboard")
    score.add_argument("--method", default="default", help="how the responses were decoded, such as aad:1")
    score.add_argument("--output", type=Path, required=True, metavar="DIR")
    score.add_argument("--method_file", type=Path, metavar="FILE", help="if --method is one of your own")

    export = add_command("export", "write a task's prompts and audio, for a model that runs elsewhere", task_args)
    export.add_argument("task", help="a task or a group")
    export.add_argument("--output", type=Path, required=True, metavar="DIR")
    export.add_argument("--sampling_rate", type=int, default=16_000, help="of the mono WAV files; default: 16000")

    receipt_args = ArgumentParser(add_help=False)
    receipt_args.add_argument(
        "--receipts", type=Path, metavar="DIR", help="the records of reruns; default: in your cache"
    )

    report = add_command(
        "report", "turn runs and bundles into a leaderboard page, tables and figures", task_args, receipt_args
    )
    report.add_argument("runs", type=Path, nargs="+", metavar="DIR")
    report.add_argument("--output", type=Path, required=True, metavar="OUT")
    report.add_argument(
        "--tasks", type=_parse_list, default=[], help="of the overall ranking; default: the yes/no ones"
    )
    report.add_argument("--title", help="the page's title")
    report.add_argument("--paper", action="store_true", help="also quote published figures that no run here matches")
    report.add_argument("--audio", action="store_true", help="add a player, and copy the clips into the report")
    report.add_argument("--only_verified", action="store_true", help="fail on anything but bundles that verify")

    test = add_command("test", "run a paired significance test between runs on the same questions")
    for name in ("first", "second"):
        test.add_argument(
            name,
            help="a results file or directory, optionally with ,KEY=VALUE for the keys model, method, task, prompt, "
            "protocol, perturbation and seed",
        )
    test.add_argument("--metric", help="default: the one that the task is ranked by")

    tune = add_command("tune", "sweep a method's parameters over a run's logged logits")
    tune.add_argument("run", type=Path, help="one model's directory, or a results file")
    tune.add_argument("--output", type=Path, metavar="OUT", help="where the heat maps go; default: beside the run")
    tune.add_argument("--tasks", type=_parse_list, default=[], help="default: all the yes/no tasks that were run")
    tune.add_argument("--seed", type=int, default=0, help="for the split of the clips")
    tune.add_argument("--method_file", type=Path, metavar="FILE", help="sweep this file's methods, and not TAD")
    tune.add_argument("--grid", **key_values, help="the values to try, such as weight=0.5,1,2")

    submit = add_command("submit", "write a bundle for a leaderboard; uploads nothing")
    submit.add_argument("run", type=Path, help="one model's directory, or a results file")
    submit.add_argument("--output", type=Path, required=True, metavar="OUT")
    submit.add_argument("--name", help="the model's public name, as developer/model")
    submit.add_argument("--organization", default="unknown", help="who ran the evaluation")
    submit.add_argument("--benchmark_id", metavar="OWNER/NAME", help="a benchmark on the Hub, for .eval_results")

    verify = add_command(
        "verify", "check a bundle's questions, answers and scores", task_args, receipt_args, model_args
    )
    verify.add_argument("bundle", type=Path, help="a bundle, or a directory of bundles")
    verify.add_argument(
        "--rerun", type=_parse_positive_int, metavar="N", help="also ask the model N random rows of each run again"
    )
    verify.add_argument("--model", help=f"for --rerun, if it is not on the Hub: {model_help}")
    verify.add_argument("--seed", type=int, help="for --rerun's rows; default: a random one")

    host = add_command("host", "write a repository that verifies submissions and publishes a leaderboard on GitHub")
    host.add_argument("directory", type=Path)
    host.add_argument("--install", required=True, metavar="SOURCE", help="where pip gets tad-eval, as git+URL@COMMIT")

    build = add_command("build", "make Random, Popular and Adversarial questions from labelled clips")
    build.add_argument("labels", type=Path, help="a table with the columns file and sound")
    build.add_argument("--output", type=Path, required=True, metavar="DIR")
    build.add_argument("--seed", type=int, default=0)
    build.add_argument("--audio_dir", type=Path, metavar="DIR", help="default: beside the table, or in audio/ there")

    audit = add_command("audit", "check a task's or a file's labels, with no model", task_args)
    audit.add_argument("task", help="a task, a group or a question file")
    return parser
