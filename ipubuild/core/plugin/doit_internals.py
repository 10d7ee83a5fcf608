"""Every use of what doit does not document, behind a check of its version.

doit tells a dodo.py nothing of `-a`, `-n`, `forget` or the tasks asked for, and a loader plugin, which is
told, would need a second file in every project. So the running command is read from the stack.
"""

import functools
import inspect
import io
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import doit
import doit.cmd_run
import doit.runner
from doit.exceptions import InvalidDodoFile, InvalidTask, TaskError, TaskFailed

from ipubuild.core.errors import BuildError

KNOWN = "0.37"  # As in pyproject.toml.
FOUND = ".".join(map(str, doit.__version__[:2]))
if FOUND != KNOWN:
    raise InvalidDodoFile(f"ipubuild needs doit {KNOWN}, not {FOUND}. Run: pip install 'doit=={KNOWN}.*'")


class Invocation:
    """The doit command that is running."""

    def __init__(self, command: Any, options: Mapping[str, Any], arguments: list[str]) -> None:
        self._command = command
        self.arguments = arguments
        self.variables: Mapping[str, str] = doit.doit_cmd._CMDLINE_VARS or {}
        self.runs: bool = command.execute_tasks  # False for `list`, `info`, `clean` and `forget`.
        self.is_help: bool = command.name == "help"
        self.jobs: int = max(1, options.get("num_process", 1))
        self.always: bool = options.get("always", False)
        self.verbosity: int | None = options.get("verbosity")
        self._goes_on: bool = options.get("continue", False)
        self._dodo = Path(options.get("dodoFile", "dodo.py"))
        self.reporter = options.get("reporter")
        self.selection: list[str] | None = command.sel_tasks  # Tasks and their arguments. None means all.
        self.database: str = options.get("dep_file", "")
        # Whether it runs just the tasks that are out of date, and prints what happens.
        self.is_plain_run: bool = (
            command.name == "run"
            and options["backend"] == "ipubuild"
            and not (self.always or options["single"] or isinstance(options["outfile"], str))
        )

    @staticmethod
    def current() -> "Invocation | None":
        frame = inspect.currentframe()
        while frame and frame.f_code is not doit.cmd_base.DoitCmdBase.execute.__code__:
            frame = frame.f_back
        if frame is None:  # Such as for `doit tabcompletion`.
            return None
        return Invocation(*(frame.f_locals[name] for name in ("self", "params", "args")))

    def stream(self) -> Any:
        return self._command.outstream or io.StringIO()  # Under `>&-`, Python has no standard output.

    def again(self) -> list[str]:
        """The command that starts another doit on this dodo.py, in this folder, with these options."""
        dodo = getattr(sys.modules.get(self._dodo.stem), "__file__", self._dodo)
        options = ["--file", str(dodo), "--dir", ".", "--process", str(self.jobs)]
        options += ["--continue"] if self._goes_on else []
        options += [] if self.verbosity is None else ["--verbosity", str(self.verbosity)]
        return [sys.executable, "-m", "doit", *options]

    def tasks(self) -> dict[str, Any]:
        return {task.name: task for task in self._command.task_list}

    def outline(self) -> list[Any]:
        """All about its tasks that decides which of them the command needs."""
        return [
            [task.name, task.targets, sorted(task.file_dep), dependencies(task), is_delayed(task)]
            for task in self._command.task_list
        ]

    def names_so_far(self) -> Iterable[str]:
        """During a run, the name of every task, with those that delayed tasks have made by now."""
        return list(self._command.control.tasks)

    def add(self, tasks: Iterable["OwnTask"], selection: list[str]) -> None:
        self._command.task_list += tasks
        self._command.sel_tasks = selection

    def intercept(self, around: Callable[[Callable[[], int | None]], int | None]) -> None:
        """Once the ordinary tasks are loaded, calls `around` with a function that carries the command out."""
        execute = self._command._execute
        if hasattr(execute, "__wrapped__"):
            raise InvalidDodoFile("Call ipubuild.tasks once, with all the targets.")

        @functools.wraps(execute)
        def wrapper(**options: Any) -> int | None:
            if "par_type" in options:
                options["par_type"] = "thread"  # They share one engine, and stages have their own processes.
            usual, doit.cmd_run.MThreadRunner = doit.cmd_run.MThreadRunner, _Runner
            try:
                return around(functools.partial(execute, **options))
            finally:
                doit.cmd_run.MThreadRunner = usual

        self._command._execute = wrapper


class _Runner(doit.runner.MThreadRunner):  # type: ignore[misc]
    """Gives doit's ready tasks to ipubuild's scheduler. Any but a stage is urgent, as it has no estimate."""

    def run_tasks(self, dispatcher: Any) -> None:
        from ipubuild.core.scheduler import Scheduler  # A quick no-op does without it.

        self._run_tasks_init(dispatcher)
        scheduler = Scheduler[Any](
            self.num_process, lambda node: self.execute_task(node.task), _readers, _seconds
        )
        ended = None
        while True:
            # One job gains nothing from a choice, and its tasks may count on running in the order given.
            while ended or len(scheduler) < scheduler.free or (self.num_process > 1 and not scheduler.urgent):
                job, ended = self.get_next_job(ended), None
                if not isinstance(job, doit.runner.JobTaskPickle):
                    break
                node = dispatcher.nodes[job.name]
                is_stage = isinstance(node.task, OwnTask) and node.task.seconds
                (scheduler.add if is_stage else scheduler.urgent.append)(node)
            if not self._stop_running:
                scheduler.start()
            if not scheduler.running:
                break
            if result := scheduler.wait():
                self.process_task_result(*result)
                ended = result[0]
        if isinstance(job, doit.runner.JobHold):
            raise InvalidTask("The remaining tasks all wait for each other.")


def _readers(node: Any) -> list[Any]:
    return [each for each in node.waiting_me if isinstance(each.task, OwnTask)]


def _seconds(node: Any) -> float:
    return node.task.seconds() if node.task.seconds else 0.0


@contextmanager
def after_each_task(call: Callable[[str, bool, str | None], None]) -> Iterator[None]:
    """For each task whose actions run, before any that depends on it is looked at.

    `call` is given its name, whether it may have changed users' files, and its message if it failed.
    """
    usual = doit.task.Task.execute

    def execute(task: Any, stream: Any) -> Any:
        failure = None
        try:
            return (failure := usual(task, stream))
        finally:
            is_stage = isinstance(task, OwnTask) and task.seconds is not None
            call(
                task.name,
                bool(task.actions) and not is_stage,
                None if failure is None else str(failure.message),
            )

    doit.task.Task.execute = execute
    try:
        yield
    finally:
        doit.task.Task.execute = usual


def on_forgetting(forget: Callable[[str], None], names: Iterable[str]) -> None:
    """`forget` and `clean --forget` tell only doit's database. `--all` stands for `names`."""
    database = doit.Globals.dep_manager
    remove, remove_all = database.remove, database.remove_all

    def forget_one(name: str) -> None:
        remove(name)
        forget(name)

    def forget_all() -> None:
        remove_all()
        for name in names:
            forget(name)

    database.remove, database.remove_all = forget_one, forget_all


def dependencies(task: Any) -> list[str]:
    """Names of tasks, and patterns of them."""
    return [*task.task_dep, *task.setup_tasks, *task.wild_dep]


def is_delayed(task: Any) -> bool:
    """Whether doit makes its sub-tasks only during the run."""
    return task.loader is not None


def may_yet_make(task: Any, word: str) -> bool:
    """Whether a word of the command line may turn out to name one of its sub-tasks, or a file of theirs."""
    return is_delayed(task) and (task.name == word.partition(":")[0] or bool(task.loader.target_regex))


def takes_arguments(task: Any) -> bool:
    return bool(task.params or task.creator_params or task.pos_arg)


class OwnTask(doit.task.Task):  # type: ignore[misc]
    """`why` gives the reason to do the work, or "" if there is none. `work` may return what it printed.

    `members` gives the tasks that take this one's place, once those that it needs have ended.
    `seconds` estimates how long a stage will run.
    """

    def __init__(
        self,
        name: str,
        work: Callable[[], str | None] | None = None,
        why: Callable[[], str] | None = None,
        needs: Sequence[str] = (),
        tidy: Callable[[TextIO, bool], None] | None = None,
        members: Callable[[], Iterator["OwnTask"]] | None = None,
        seconds: Callable[[], float] | None = None,
        **settings: Any,
    ) -> None:
        self.seconds = seconds
        self._work, self._status, self._tidy = work and _Work(work), why and _Status(why), tidy
        actions, uptodate = ([each] if each else [] for each in (self._work, self._status))
        loader = doit.task.DelayedLoader(members) if members else None
        super().__init__(name, actions, task_dep=list(needs), uptodate=uptodate, loader=loader, **settings)

    def was_skipped(self) -> bool:
        """Whether it has work that doit neither did nor found up to date."""
        is_current = self._status is not None and self._status.reason == ""
        return self._work is not None and not self._work.is_done and not is_current

    def do_again(self) -> None:
        """If its work was done, or found to be needless."""
        if self._work and not self.was_skipped():
            self._work.work()

    def clean(self, outstream: TextIO, dryrun: bool) -> None:
        if self._tidy:
            self._tidy(outstream, dryrun)


class _Work(doit.action.BaseAction):  # type: ignore[misc]
    """doit's PythonAction would swap sys.stdout, which all threads share."""

    def __init__(self, work: Callable[[], str | None]) -> None:
        self.work = work
        self.out = self.err = self.result = None
        self.values: dict[str, Any] = {}
        self.is_done = False

    def execute(self, out: object = None, err: object = None) -> Any:
        try:
            self.out = self.work()  # type: ignore[assignment]
        except BuildError as error:
            return TaskFailed(str(error))
        except (Exception, SystemExit):  # doit would take sys.exit(0) for the success of the whole run.
            return TaskError(traceback.format_exc())
        self.is_done = True
        return None


class _Status:
    __signature__ = inspect.Signature()  # doit asks each one, and working it out is slow.

    def __init__(self, why: Callable[[], str]) -> None:
        self._why = why
        self.reason: str | None = None

    def __call__(self) -> bool:
        try:
            self.reason = self._why()
        except (BuildError, OSError) as error:  # The work will meet it again, and report it.
            self.reason = str(error)
        return not self.reason

    def __str__(self) -> str:
        """`doit info` prints it."""
        return self.reason or ""
