"""What an action is given: a project, with its cache and its engine open."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ipubuild.core.declare.project import Project
from ipubuild.core.declare.target import Target
from ipubuild.core.engine.build import Engine
from ipubuild.core.events import Listener, failed_row
from ipubuild.core.host import cores
from ipubuild.core.store.cache import Cache


@dataclass(frozen=True)
class Context:
    project: Project
    cache: Cache
    engine: Engine
    jobs: int
    listener: Listener
    variables: Mapping[str, str] = field(default_factory=dict)
    say: Callable[[str], None] = print
    target_name: str | None = None  # None for a task about the whole project.
    is_in_group: bool = False  # Whether it was asked for only with every other target's, as by `doit lock`.
    doit: Sequence[str] = ()  # The command that runs another doit as this one was run.

    @property
    def root(self) -> Path:
        return self.project.root

    @property
    def target(self) -> Target:
        assert self.target_name is not None
        return self.project.target(self.target_name)

    def finish(self) -> dict[str, Any]:
        """Ends the build, and gives what goes in build/last-run.json."""
        self.engine.close()
        rows = [row for row, _ in self.engine.unread().values()]
        rows += [done.row() for done in self.engine.results().values()]
        for node, error in self.engine.failures().items():
            rows.append(failed_row(node.name, str(error), error.seconds))
        return {"stages": rows} | self.cache.finish()


@contextmanager
def opened(
    project: Project, listener: Listener | None = None, jobs: int = 0, always: bool = False, **where: Any
) -> Iterator[Context]:
    """`where` goes to the cache. By default there is a job for each core."""
    listener, jobs = listener or Listener(), jobs or cores()
    with (
        closing(Cache(project.root, listener.warn, listener.remark, **where)) as cache,
        closing(Engine(project, cache, listener, jobs, always)) as engine,
    ):
        yield Context(project, cache, engine, jobs, listener)
