"""Makes a doit task of each stage, family, delivery and action. doit orders them; the engine decides."""

import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TextIO

from ipubuild.core.declare.inputs import Sections
from ipubuild.core.declare.stage import Command, Family, Node, Stage
from ipubuild.core.declare.target import Action, Target
from ipubuild.core.declare.walk import Members, mentioned, walk
from ipubuild.core.engine.deliver import STALE, Delivery, clean
from ipubuild.core.engine.policy import PULL
from ipubuild.core.errors import BuildError, listed, prefixed, suggestion
from ipubuild.core.events import UNCHANGED, Done, StageFailed
from ipubuild.core.plugin.doit_internals import OwnTask
from ipubuild.core.plugin.order import Order
from ipubuild.core.plugin.reports import Reports
from ipubuild.core.plugin.session import Session
from ipubuild.core.tasks import catalog


class Tasks:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.ordinary = session.invocation.tasks()
        self.own: dict[str, OwnTask] = {}
        self.variables: dict[str, Sequence[str]] = {}  # What each task takes, by its name.
        self.actions: dict[str, Action] = {}  # For each task that is one.
        self.targets: dict[str, Target] = {}  # For each task that belongs to one.
        self.inputs: dict[str, Any] = {}  # The stages that each task stands for.
        self.in_turn: set[str] = set()
        self.editing: set[str] = set()  # Tasks that write files which stages read.
        self.consulting: set[str] = set()  # Tasks that need the team's word on every result.
        self.from_empty: set[str] = set()  # Tasks that take nothing made on an earlier build's state.
        self.turns: dict[str, int] = {}  # The place on the command line of the first task that needs each.
        self.needed: set[str] = set()  # The tasks that the command asks for, with all that they depend on.
        self.builders: list[str] = []  # Tasks that may make any target's stages.
        self.asking: set[str] = set()  # Tasks that only say what builds did or would do.
        self._delivered: list[str] = []  # The targets whose folders have been found or brought up to date.
        self.order = Order(session, self.ordinary, self.own)
        self.reports = Reports(session, self.targets)
        self._conclusions: list[OwnTask] = []  # Deliveries and checks, which speak for the stages' bytes.
        self._due: dict[str, Delivery] = {}  # For each target whose folder has been found out of date.
        self._written: set[str] = set()  # The deliveries that wrote a file.
        self._outputs_of = session.project.outputs
        self._nodes: set[Node] = set()
        self._standing: set[Node] = set()  # Those that the snapshot vouched for. They have no tasks.
        self._watched: set[str] = set()  # The tasks `watch:T` that were added apart from their targets.
        self._may_wait = False  # Whether any stage may wait for a task that is no stage.
        self._wanted: set[str] = set()  # Such tasks. Their targets may have none yet.
        self._unordered: list[tuple[str, Any, Target]] = []  # Tasks that make stages, each with those stages.
        for name, action in catalog.FOR_THE_PROJECT.items():
            self._add_action(name, action)
            self.builders += [name] if action.builds else []

    def add_target(self, name: str) -> None:
        target, earlier = self.session.project.target(name), len(self.own)
        judged, is_base = target.judged, catalog.NO_VERDICTS in self.session.invocation.variables
        if is_base:
            from ipubuild.core.tasks.checks.products import without_verdicts

            target = replace(target, outputs=without_verdicts(target.outputs))
        if taken := sorted(target.actions.keys() & {"build", *catalog.FOR_EVERY_TARGET}):
            raise BuildError(f"{taken[0]}:{name} is ipubuild's own task. Rename the target's action.")
        actions = {**catalog.FOR_EVERY_TARGET, **target.actions}
        self._add_nodes(
            [target.outputs, [action.needs for action in actions.values()]], target, may_stand=True
        )
        work, why = partial(self._deliver, target), partial(self._why_deliver, target)
        needs, tidy, doc = self._names(target.outputs), partial(self._clean, name), f"Write build/{name}/"
        if is_base:
            needs = self._add_verdicts_of_base(judged, target, needs)
        task = OwnTask(f"build:{name}", work, why, needs, tidy, doc=doc, subtask_of="build")
        self._conclusions.append(self._add(task, target.outputs, [*target.variables, "scheduler"]))
        for verb, action in actions.items():
            if f"{verb}:{name}" not in self._watched:
                self._add_action(f"{verb}:{name}", action, name, target.variables)
        self.reports.targets[f"report:{name}"] = name
        self.targets |= dict.fromkeys(list(self.own)[earlier:], target)
        made = {"gate": target.judged, "debug": target.judged, "lock": target.measured}
        for builder in *self.builders, *(f"{verb}:{name}" for verb in actions if actions[verb].builds):
            self._unordered.append((builder, made.get(builder.partition(":")[0], target.outputs), target))

    def put_in_order(self) -> None:
        """Has the new stages wait for the tasks that they must, and so too the tasks that make them."""
        while self._wanted:
            name = self._wanted.pop().partition(":")[2]
            if f"build:{name}" not in self.own and name in self.session.project.names():
                try:
                    self.add_target(name)
                except BuildError as error:
                    self.add_broken_target(name, error)
        unordered, self._unordered = self._unordered, []
        if self._may_wait:
            for builder, value, _ in unordered:
                self.order.built_by[builder] += self._names(value)
            self.order.apply()
            for builder, value, target in unordered:
                # To list a family is to build what it is over, and that may be the stage to debug.
                self.own[builder].task_dep += self._awaited(value, target, not builder.startswith("debug:"))

    def add_broken_target(self, name: str, error: BuildError) -> None:
        """Its tasks fail if they are run, and other targets are not held up."""
        self.add_watch(name)
        for verb in ("build", *(verb for verb in catalog.FOR_EVERY_TARGET if verb != "watch")):
            tidy = partial(self._clean, name) if verb == "build" else None
            doc = f"Broken: {error}"
            self._add(OwnTask(f"{verb}:{name}", partial(_fail, error), tidy=tidy, doc=doc, subtask_of=verb))
        self.reports.targets[f"report:{name}"] = name

    def add_watch(self, name: str) -> None:
        """Adds `watch:T` without T's stages. It builds in another doit, so it can start on a broken rule."""
        if (task := f"watch:{name}") in self.own:
            return
        try:
            self.targets[task] = self.session.project.reached(self.session.project.target(name))[0]
            variables = list(self.targets[task].variables)
        except BuildError:  # Each build checks the variables, once the rule can say which are its own.
            variables = list(self.session.invocation.variables)
        self._add_action(task, catalog.FOR_EVERY_TARGET["watch"], name, variables)
        self._watched.add(task)

    def add_groups(self) -> None:
        """`build` is every `build:T`, and so on."""
        groups: dict[str, list[OwnTask]] = {"build": []}
        for task in self.own.values():
            if task.name.startswith(f"{task.subtask_of}:"):
                groups.setdefault(task.subtask_of, []).append(task)
        for verb, members in groups.items():
            if verb not in self.own:
                names = [task.name for task in members]
                doc = "Write build/T/" if verb == "build" else members[0].doc
                targets = ", ".join(name.partition(":")[2] for name in names) or "rules/"
                doc += f" ({verb}:T, for T in {targets})"
                task = OwnTask(verb, needs=names, doc=doc, has_subtask=True)
                self._add(task, variables=[each for name in names for each in self.variables[name]])
                for kind in self.in_turn, self.editing, self.asking:
                    kind.update([verb] if kind.intersection(names) else [])

    @property
    def may_narrow(self) -> bool:
        """Whether an edit can reach stages only through their needs, and all are there to be delivered."""
        return not self.order.awaited and self.session.only_delivers and not self._links_into_build

    def said_by_a_no_op(self) -> list[str]:
        passes = [done.as_kept() for done in self.session.engine.results().values() if done.record.passed]
        return [*map(_pass, passes), *map(_up_to_date, self._delivered)]

    def owner(self, task: str) -> Target | None:
        """Returns a task's target. A stage goes by its name, as a target built on it may have added it."""
        return self.targets.get(f"build:{task.partition('/')[0]}") or self.targets.get(task)

    def inherited(self, names: list[str], is_for_all: bool) -> Iterator[tuple[str, Target]]:
        """Gives each variable but the variants, with its target, of all that these tasks build, or of all."""
        project = self.session.project
        owners = dict.fromkeys(map(self.owner, sorted(self.order.with_dependencies(names))))
        reached = (each for owner in owners if owner for each in project.reached(owner))
        for target in project.targets() if is_for_all else reached:
            for name in target.variables:
                if name in target.defaults or name not in project.variants:
                    yield name, target

    def conclude(self) -> list[str]:
        """If a result was withdrawn, or came back with other bytes, all that spoke for it is done again.

        It returns the errors. A task that read a delivery cannot be done again, so that is one.
        """
        errors: dict[str, None] = {}
        withdrawals = 0
        self._written.clear()
        while withdrawals != self.session.withdrawals and not errors:
            withdrawals = self.session.withdrawals
            self.session.console.remark(
                "A result was revoked, or lost and made again with other bytes. Checking all that used it."
            )
            for work in self.session.engine.settle_withdrawn, *(task.do_again for task in self._conclusions):
                try:
                    work()
                except BuildError as error:
                    errors[str(error)] = None
        return [*errors, *(self._overtaken() if self._written else ()), *self._read_too_soon()]

    def forget(self, name: str) -> None:
        if inputs := self.inputs.get(name):
            nodes = [visit.node for visit in walk(inputs)] if name.startswith("build:") else mentioned(inputs)
            self.session.engine.history.forget(nodes)

    def _overtaken(self) -> Iterator[str]:
        """Gives an error for each ordinary task or stage that came after a delivery which was repeated."""
        stages = {name: task for name, task in self.own.items() if task.seconds}
        for name, task in (self.ordinary | stages).items():
            if name in self.needed and (stale := self._written.intersection(task.task_dep)):
                yield f"{name} came after {min(stale)}, whose files have changed since. Run doit again."

    @cached_property
    def _links_into_build(self) -> dict[str, str]:
        return self.session.engine.workspace.hasher.links_into(self.session.project.root / "build")

    def _read_too_soon(self) -> Iterator[str]:
        """No stage waits for a delivery that only a link inside one of its folders leads to."""
        for link, real in self._links_into_build.items() if self._delivered else ():
            hasher, target = self.session.engine.workspace.hasher, real.partition("/")[0]
            if target in self._delivered and hasher.has_changed(link):
                yield (
                    f"{hasher.shown(Path(link))} leads to build/{real}, which was written after a stage "
                    f'had read it. Give that stage after = ["build:{target}"].'
                )

    def _add(self, task: OwnTask, inputs: Any = (), variables: Sequence[str] = ()) -> OwnTask:
        if self.own.setdefault(task.name, task) is not task:
            raise BuildError(f"Two stages or tasks are named {task.name}.")
        self.inputs[task.name], self.variables[task.name] = inputs, variables
        return task

    def _names(self, value: Any) -> list[str]:
        return self._with_tasks(mentioned(value, self._outputs_of))

    def _with_tasks(self, nodes: Iterable[Node]) -> list[str]:
        return list(dict.fromkeys(node.name for node in nodes if node not in self._standing))

    def _add_nodes(self, value: Any, target: Target, may_stand: bool = False) -> None:
        for node, needs, _, _ in walk(value, self._outputs_of, skip=self._nodes):
            self._nodes.add(node)
            if may_stand and self.session.standing.admit(node, needs):
                self._standing.add(node)
                continue
            settings: dict[str, Any] = {"subtask_of": "stages"}  # Only `doit list --all` shows it.
            before = self._with_tasks(needs)
            if isinstance(node, Stage):
                work, why = partial(self._ensure, node), partial(self._why_ensure, node)
                settings |= {"doc": node.description(), "meta": {"pool": node.pool}}
                task = OwnTask(node.name, work, why, before, seconds=partial(self._seconds, node), **settings)
            else:
                settings |= {"doc": "A family of stages", "members": partial(self._members, node, target)}
                task = OwnTask(node.name, None, partial(self._why_forecast, node), before, **settings)
            self._add(task, node, [*target.variables, "scheduler"])
            if isinstance(node, Stage):
                self._wanted.update(awaited := self.order.note(node))
            self._may_wait |= bool(awaited) if isinstance(node, Stage) else node.may_wait

    def _add_verdicts_of_base(self, judged: Any, target: Target, needs: list[str]) -> list[str]:
        """They are looked up, for their keys and figures. Only those that a bisection asks for may run."""
        if figure := self.session.invocation.variables.get(catalog.MEASURE):
            nodes = [each.node for each in walk(judged)]
            givers = [node for node in nodes if isinstance(node, Family) or node.may_give(figure)]
            self._add_nodes(givers, target)
            return [*needs, *self._names(givers)]
        task = OwnTask(f"the verdicts of {target.name}", partial(self._look_up, judged), None, needs)
        return [self._add(task).name]

    def _awaited(self, value: Any, target: Target, may_list: bool = True) -> list[str]:
        """Returns the tasks that must run before the engine is asked for an input."""
        names: list[str] = []
        for node, *_ in walk(value, self._outputs_of):
            names += self.order.awaited.get(node, ())
            if isinstance(node, Family) and node.may_wait and may_list and self.session.invocation.runs:
                names.append(name := f"the members of {node.name}")
                if name not in self.own:
                    listing = partial(self._members, node, target, name)
                    self._add(OwnTask(name, needs=self._awaited(node.over, target), members=listing))
        return list(dict.fromkeys(names))

    def _members(self, family: Family, target: Target, listing: str = "") -> Iterator[OwnTask]:
        """doit calls it once the stages that the family reads have ended, even in failure.

        A gate makes the members itself, and so needs a `listing` task, which only waits for what they do.
        """
        name, earlier = listing or family.name, len(self.own)
        try:
            members = self.session.engine.members(family)
            self._check_after(family, members)
            self._add_nodes(members, target)
            self.put_in_order()
            needs = self._awaited(members, target) if listing else self._names(members)
            turn, added = self.turns.get(name, len(self.turns)), list(self.own.values())[earlier:]
            for task in added:
                # A stage held for a later turn may be waiting for this family. The engine will make it.
                task.task_dep = [
                    each for each in task.task_dep if self.turns.get(each, 0) <= turn or each in self.ordinary
                ]
            self.own[name] = OwnTask(name, needs=needs)
            self.order.refuse_cycles([name])
            yield from (*added, self.own[name])
        except BuildError as error:
            # A gate meets a stage's failure itself, and reports it.
            is_for_the_gate = listing and isinstance(error, StageFailed)
            yield OwnTask(name, None if is_for_the_gate else partial(_fail, error))

    def _check_after(self, family: Family, members: Members) -> None:
        """doit checks the dependencies only of the tasks that it starts with."""
        visits = list(walk(members, self._outputs_of, skip=self._nodes))
        known = {*self.session.invocation.names_so_far(), *(visit.node.name for visit in visits)}
        known |= {f"build:{name}" for name in self.session.project.names()}
        for visit in visits:
            for name in visit.after:
                if name not in known and "*" not in name:
                    fault = f"{visit.node.name} is after {name!r}, which is no task."
                    message = f"{family.name}: {fault} {suggestion(name, known)}"
                    self.session.failed_families[family.name] = message  # The engine knows nothing of it.
                    raise BuildError(message)

    def _add_action(
        self, name: str, action: Action, target: str | None = None, inherited: Iterable[str] = ()
    ) -> None:
        def work() -> None:
            self.session.concerns_targets |= target is not None
            self.reports.owed.pop(name, None)
            is_in_group = group in self.needed and name not in (self.session.invocation.selection or ())
            context = replace(self.session.context(target), is_in_group=is_in_group)
            if action.function:
                with prefixed(f"{name}: Cannot find {action.function}", (ImportError, AttributeError)):
                    function = pkgutil.resolve_name(action.function)
                function(context, **action.args)

        group = name.partition(":")[0] if target else None
        delivery = [f"build:{target}"] if target and action.delivers else []
        task = OwnTask(
            name, work, None, [*delivery, *self._names(action.needs)], doc=action.doc, subtask_of=group
        )
        variables = [*action.variables, *inherited]
        self._add(task, action.needs, variables + (["scheduler"] if action.needs else []))
        self.actions[name] = action
        self.in_turn.update([name] if action.in_turn or action.edits else [])
        self.editing.update([name] if action.edits else [])
        self.consulting.update([name] if action.consults_team else [])
        self.from_empty.update([name] if action.from_empty else [])
        self.asking.update([name] if action.only_asks else [])
        self._conclusions += [task] if action.builds else []

    def _why_ensure(self, stage: Stage) -> str:
        if not self.session.invocation.runs:
            return self._why_forecast(stage)
        self.session.concerns_targets = True
        engine = self.session.engine
        if any(isinstance(arg, Sections) for arg in stage.args.values()) and not engine.history.arrival(
            stage.name
        ):
            return "not built here before"  # Its large files are then hashed in a job, and hold up no other.
        done = engine.keep(stage)
        if done is None or done.record.passed is False or self.session.invocation.always:
            return "not in the local store"
        self._ensure(stage)
        return ""

    def _ensure(self, stage: Stage) -> str:
        done = self.session.engine.ensure(stage)
        if done.record.passed is False:
            raise BuildError(f"{done.verdict()}\n{self.session.project.how_to_debug(stage)}")
        if done.record.passed:
            self.session.console.say(_pass(done))
        return done.log

    def _look_up(self, value: Any) -> None:
        self.session.engine.settle(value, PULL)

    def _seconds(self, stage: Stage) -> float:
        return self.session.engine.seconds(stage)

    def _why_forecast(self, node: Node) -> str:
        step = self.session.forecast.step(node)
        return "" if step.fate == "kept" else f"{step.fate}: {step.reason}"

    def _why_deliver(self, target: Target) -> str:
        if not self.session.invocation.runs:
            steps = [step for step in self.session.forecast.of_target(target) if step.fate != "kept"]
            return f"{steps[0].name} {steps[0].fate}: {steps[0].reason}" if steps else ""
        self._delivered.append(target.name)
        if self.session.invocation.always:
            return STALE
        if not (delivery := self.session.engine.delivery(target)).is_current():
            self._due[target.name] = delivery
            return STALE
        self.session.console.remark(_up_to_date(target.name))
        return ""

    def _deliver(self, target: Target) -> None:
        written = self.session.engine.deliver(target, self._due.pop(target.name, None))
        names = listed(written, 1)
        self._written.update([f"build:{target.name}"] if names else [])
        self.session.console.remark(
            f"Wrote build/{target.name}/{names}" if names else _up_to_date(target.name)
        )

    def _clean(self, target: str, stream: TextIO, dry_run: bool) -> None:
        for name in clean(self.session.project.root / "build" / target, dry_run):
            stream.write(f"build:{target} - removing file 'build/{target}/{name}'\n")


def _pass(done: Done) -> str:
    is_old_log = isinstance(done.stage.function, Command) and done.reason == UNCHANGED
    return done.verdict(with_summary=not is_old_log)


def _up_to_date(target: str) -> str:
    return f"build/{target}/ is up to date."


def _fail(error: BaseException) -> None:
    raise error
