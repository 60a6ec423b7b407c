"""Continue a run's checkpoint, with its optimiser and its position in the data, as a new run.

plainrl fork runs/base runs/kl --kl-coef 0.04 --steps 200
plainrl fork runs/base runs/idea --step 20 --script idea/grpo.py

Other flags go to the script, and omitted ones keep the parent's values. The parent is only read.
Repeating the command resumes the fork. This executes the run's stored code, so fork only runs that you trust.
"""

from pathlib import Path

from plainrl.cli.copy import iterate_imports
from plainrl.cli.resume import continue_run, create_parser, read_run_config, select_script
from plainrl.errors import InputError, log_message
from plainrl.runs.config import get_fork_parent, read_config
from plainrl.runs.forks import FORK_REQUEST, Fork, is_incomplete_fork


def validate_script(script: Path) -> None:
    """A script with its own run storage would ignore the request, and train from step 0."""
    try:
        imports = list(iterate_imports(script))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{script} is not valid Python: {error}.") from None
    if not any(name.startswith("plainrl.runs") for name in imports):
        hint = "Make your edit in a new `plainrl copy`, and pass that as --script."
        raise InputError(f"{script} does not import plainrl.runs, so it cannot continue another run. {hint}")


def main(argv: list[str]) -> None:
    parser = create_parser("fork", __doc__)
    parser.add_argument("new_run", metavar="NEW_RUN", type=Path, help="the fork's directory")
    parser.add_argument("--step", metavar="N", type=int, help="a step kept by --keep-checkpoints, or the last")
    args, flags = parser.parse_known_args(argv)
    existing_config = read_config(args.new_run)
    if existing_config:
        is_same_parent = get_fork_parent(args.new_run, existing_config) == args.run.resolve()
        if not is_same_parent or args.step not in (None, existing_config["fork"]["step"]):
            raise InputError(f"{args.new_run} holds another run. Choose another NEW_RUN.")
        if not is_incomplete_fork(args.new_run, existing_config):
            log_message(f"{args.new_run} was forked at step {existing_config['fork']['step']} already, and is resumed.")
            script = select_script(args.new_run, existing_config, args.script, flags)
            return continue_run(args.new_run, args.new_run, script, flags)
    script = select_script(args.run, read_run_config(args.run), args.script, flags)
    validate_script(script)
    with FORK_REQUEST.set(Fork(args.run.resolve(), args.step)):
        continue_run(args.run, args.new_run, script, flags)
