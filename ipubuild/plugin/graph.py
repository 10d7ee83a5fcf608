"""Makes a doit task of each stage, family, delivery and action. doit orders them; the engine decides."""

import pkgutil
from collections.abc import Iterator
from functools import partial
from typing import Any, TextIO

from doit.task import DelayedLoader

from ipubuild.engine.declare.stage import Action, Family, Node, Stage, Target, in_order, mentioned, needs
from ipubuild.engine.deliver import clean
from ipubuild.errors import BuildError
from ipubuild.plugin.session import Session
from ipubuild.plugin.task import OwnTask
from ipubuild.workflows import catalog


class Graph:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.tasks: dict[str, OwnTask] = {}
        self.variables: dict[str, list[str]] = {}  # What each task takes, by its name.
        self.inputs: dict[str, Any] = {}  # The stages that each task stands for.
        self.in_turn: set[str] = set()
        self.turns: dict[str, int] = {}  # The place on the command line of the first task that needs each.
        self.builders: list[str] = []  # Tasks that may make any target's stages.
        self._targets = session.project.target
        self._nodes: set[Node] = set()
        for name, action in catalog.FOR_THE_PROJECT.items():
            self._add_action(name, action, None)
            self.builders += [name] if action.builds else []

    def add_target(self, name: str) -> None:
        target = self._targets(name)
        actions = {**catalog.FOR_EVERY_TARGET, **target.actions}
        self._add_nodes([target.outputs, [action.needs for action in actions.values()]], name)
        self._add(
            OwnTask(
                f"build:{name}",
                partial(self._deliver, target),
                partial(self._why_deliver, target),
                self._names(target.outputs),
                partial(self._clean, name),
                doc=f"Write build/{name}/",
                subtask_of="build",
            ),
            target.outputs,
        )
        self.variables[f"build:{name}"] = list(target.variables)
        for verb, action in actions.items():
            self._add_action(f"{verb}:{name}", action, target)
        nodes = in_order(target.outputs, self._targets)
        after = [task for node in nodes if isinstance(node, Stage) for task in node.after]
        for builder in *self.builders, *(f"{verb}:{name}" for verb in actions if actions[verb].builds):
            self.tasks[builder].task_dep += after

    def add_broken_target(self, name: str, error: BuildError) -> None:
        """Its tasks fail if they are run, and other targets are not held up."""
        for verb in ("build", *catalog.FOR_EVERY_TARGET):
            tidy = partial(self._clean, name) if verb == "build" else None
            doc = f"Broken: {error}"
            self._add(OwnTask(f"{verb}:{name}", partial(_fail, error), tidy=tidy, doc=doc, subtask_of=verb))

    def add_groups(self) -> None:
        """`build` is every `build:T`, and so on."""
        groups: dict[str, list[OwnTask]] = {"build": []}
        for task in self.tasks.values():
            if task.name.startswith(f"{task.subtask_of}:"):
                groups.setdefault(task.subtask_of, []).append(task)
        for verb, members in groups.items():
            if verb not in self.tasks:
                names = [task.name for task in members]
                doc = "Write build/T/" if verb == "build" else members[0].doc
                doc += (
                    f" ({verb}:T, for T in {', '.join(name.partition(':')[2] for name in names) or 'rules/'})"
                )
                self._add(OwnTask(verb, needs=names, doc=doc, has_subtask=True))
                self.in_turn.update([verb] if self.in_turn.intersection(names) else [])
                self.variables[verb] = [each for name in names for each in self.variables.get(name, ())]

    def _add(self, task: OwnTask, inputs: Any = ()) -> OwnTask:
        if self.tasks.setdefault(task.name, task) is not task:
            raise BuildError(f"Two stages or tasks are named {task.name}.")
        self.inputs[task.name] = inputs
        return task

    def _names(self, value: Any) -> list[str]:
        return list(dict.fromkeys(node.name for node in mentioned(value, self._targets)))

    def _add_nodes(self, value: Any, target: str) -> list[OwnTask]:
        added = []
        for node in in_order(value, self._targets, skip=self._nodes):
            settings: dict[str, Any] = {"subtask_of": "stages"}  # Only `doit list --all` shows it.
            before = [need.name for need in needs(node, self._targets)]
            if isinstance(node, Stage):
                work, why = partial(self._ensure, node), partial(self._why_ensure, node)
                settings |= {"doc": node.description(), "meta": {"pool": node.pool}}
                task = OwnTask(node.name, work, why, [*before, *node.after], **settings)
            else:
                loader = DelayedLoader(partial(self._members, node, target))
                why = partial(self._why_forecast, node)
                task = OwnTask(
                    node.name, None, why, before, doc="A family of stages", loader=loader, **settings
                )
            added.append(self._add(task, node))
            self.variables[node.name] = list(self._targets(target).variables)
            self._nodes.add(node)
        return added

    def _members(self, family: Family, target: str) -> Iterator[OwnTask]:
        """doit calls it once the stages that the family reads have ended, even in failure."""
        try:
            members = self.session.engine.members(family)
            turn = self.turns.get(family.name, len(self.turns))
            for task in self._add_nodes(members, target):
                # A stage held for a later turn may be waiting for this family. The engine will make it.
                task.task_dep = [name for name in task.task_dep if self.turns.get(name, 0) <= turn]
                yield task
            yield OwnTask(family.name, needs=self._names(members))
        except BuildError as error:
            yield OwnTask(family.name, partial(_fail, error))

    def _add_action(self, name: str, action: Action, target: Target | None) -> None:
        def work() -> None:
            self.session.concerns_targets |= target is not None
            context = self.session.context(target.name if target else None)
            if action.function:
                pkgutil.resolve_name(action.function)(context, **action.args)
            self.session.finished.add(name)

        group = name.partition(":")[0] if target else None
        self._add(
            OwnTask(name, work, None, self._names(action.needs), doc=action.doc, subtask_of=group),
            action.needs,
        )
        self.in_turn.update([name] if action.in_turn else [])
        self.variables[name] = [*action.variables, *(target.variables if target else ())]

    def _why_ensure(self, stage: Stage) -> str:
        if not self.session.invocation.runs:
            return self._why_forecast(stage)
        self.session.concerns_targets = True
        done = self.session.engine.keep(stage)
        if done is None or done.record.passed is False or self.session.engine.always:
            return "not in the local store"
        self._ensure(stage)
        return ""

    def _ensure(self, stage: Stage) -> str:
        done = self.session.engine.ensure(stage)
        if done.record.passed is False:
            raise BuildError(done.verdict())
        if done.record.passed:
            self.session.console.say(done.verdict())
        self.session.finished.add(stage.name)
        return done.log

    def _why_forecast(self, node: Node) -> str:
        step = self.session.forecast.step(node)
        return "" if step.fate == "kept" else f"{step.fate}: {step.reason}"

    def _why_deliver(self, target: Target) -> str:
        if not self.session.invocation.runs:
            steps = [step for step in self.session.forecast.of_target(target) if step.fate != "kept"]
            return f"{steps[0].name} {steps[0].fate}: {steps[0].reason}" if steps else ""
        if self.session.engine.always or not self.session.engine.delivery(target).is_current():
            return "missing or different"
        self.session.console.remark(f"build/{target.name}/ is up to date.")
        self.session.finished.add(f"build:{target.name}")
        return ""

    def _deliver(self, target: Target) -> None:
        names = self.session.engine.deliver(target)
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        where = f"build/{target.name}/"
        self.session.console.remark(f"Wrote {where}{names[0]}{more}" if names else f"{where} is up to date.")
        self.session.finished.add(f"build:{target.name}")

    def _clean(self, target: str, stream: TextIO, dry_run: bool) -> None:
        for name in clean(self.session.project.root / "build" / target, dry_run):
            stream.write(f"build:{target} - removing file 'build/{target}/{name}'\n")


def _fail(error: BuildError) -> None:
    raise error
