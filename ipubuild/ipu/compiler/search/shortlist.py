"""Plans and estimates every proposal, and ranks those that promise fewer cycles than the incumbent."""

from collections.abc import Iterator, Sequence

from attrs import evolve, frozen

from ipubuild.ipu.compiler.capacity import USUAL_ROOM
from ipubuild.ipu.compiler.low.memory import memory
from ipubuild.ipu.compiler.plan.planner import Planned
from ipubuild.ipu.compiler.plan.recipe import Recipe, plain
from ipubuild.ipu.compiler.search import proposals
from ipubuild.ipu.compiler.search.candidates import Candidate, Document, of_edit
from ipubuild.ipu.compiler.search.failures import repeats
from ipubuild.ipu.compiler.search.mappings import Transposition, relabelled
from ipubuild.ipu.compiler.search.neighbourhoods import Neighbourhoods
from ipubuild.ipu.compiler.search.problem import Problem, identity
from ipubuild.ipu.compiler.search.proposals import Edit, Precisions
from ipubuild.ipu.compiler.search.shares import Progress, Share, counted


@frozen
class Experience:
    """From the rounds before this incumbent's.

    `failed` has the entries of each edit that failed. `hopeless` has the neighbourhood key of each that was
    invalid or promised no gain.
    """

    failed: tuple[tuple[str, ...], ...] = ()
    hopeless: tuple[str, ...] = ()


@frozen
class Round:
    """It does not depend on what has been attempted since its incumbent won."""

    recipe: Document
    candidates: tuple[Candidate, ...]
    alternatives: Document
    inputs: dict[str, str]
    hopeless: tuple[str, ...] = ()


def propose(
    problem: Problem,
    recipe: Recipe,
    transposition: Transposition,
    precisions: Precisions,
    experience: Experience,
    fits: bool = True,
    progress: Progress = lambda done, total: None,
) -> Round:
    """Unless the incumbent `fits`, saving memory counts for more than saving cycles."""
    incumbent = problem.planned(recipe)
    ranking, hopeless = _Ranking(problem, incumbent, experience.failed, fits), []
    for key, edits in counted(ranking.offered(precisions), progress):
        if key in experience.hopeless or not ranking.consider(edits):
            hopeless.append(key)
    ranking.join()
    ranking.transpose(transposition)
    for_the_reader = _alternatives(incumbent), _inputs(incumbent)
    return Round(incumbent.recipe.as_json(), ranking.candidates(), *for_the_reader, tuple(hopeless))


def sift(
    problem: Problem,
    recipe: Recipe,
    precisions: Precisions,
    experience: Experience,
    fits: bool,
    share: Share,
    progress: Progress = lambda done, total: None,
) -> list[str]:
    """The keys that `propose` would find hopeless, among one share of the proposals.

    Most are hopeless, so finding them is most of a round's work, and several processes can do that.
    """
    ranking = _Ranking(problem, problem.planned(recipe), experience.failed, fits)
    unknown = [(key, edits) for key, edits in ranking.offered(precisions) if key not in experience.hopeless]
    return [key for key, edits in counted(share.of(unknown), progress) if not any(ranking.gains(edits))]


class _Ranking:
    def __init__(
        self, problem: Problem, incumbent: Planned, failed: Sequence[Sequence[str]], fits: bool
    ) -> None:
        if not fits:
            problem = evolve(problem, room=min(USUAL_ROOM, int(memory(incumbent.mid).max()) * 15 // 16))
        self._problem, self._incumbent, self._recipe = problem, incumbent, incumbent.recipe
        self._to_beat, self._excess = problem.cost(incumbent), problem.excess(incumbent)
        # An entry that has since won is not what made an edit fail.
        held = set(proposals.entries({path: made.value for path, made in incumbent.decisions.items()}))
        self._suspects = [set(entries) - held for entries in failed]
        self._programs: dict[str, Candidate] = {}
        self._gains: list[tuple[int, Edit]] = []

    def allows(self, edit: Edit) -> bool:
        return not repeats(proposals.entries(edit), self._suspects)

    def offered(self, precisions: Precisions) -> list[tuple[str, list[Edit]]]:
        """Each series less the edits that have failed, with its neighbourhood key."""
        near, every = Neighbourhoods(self._incumbent), proposals.series(self._incumbent, precisions)
        allowed = (list(filter(self.allows, series)) for series in every)
        return [(near.key(edits), edits) for edits in allowed if edits]

    def gains(self, series: list[Edit]) -> Iterator[tuple[Edit, Planned, int]]:
        """Those that promise a gain, even one that does not fit.

        The series ends once two in a row promise none, and the second is the slower.
        """
        costs: list[int] = []
        for edit in series:
            if not (tried := self._tried(edit)):
                continue
            planned, cost = tried
            if cost < self._to_beat:
                yield edit, planned, cost
            elif costs and self._to_beat <= costs[-1] < cost and self._problem.room is None:
                return
            costs.append(cost)

    def consider(self, series: list[Edit]) -> bool:
        """Offers its gains, and says whether it has any."""
        gains = list(self.gains(series))
        for edit, planned, cost in gains:
            self._offer(edit, planned, cost)
            flip = proposals.twin(edit, planned, self._problem.graph)
            if flip and (twin := self._tried(edit | flip)):
                self._offer(edit | flip, *twin)
        return bool(gains)

    def join(self) -> None:
        """Joins the edits that gain together, so that one attempt can take many."""
        for checks_room in False, True:  # It is slow to check each step, and most joined edits fit.
            joined = self._joined(checks_room)
            if any(joined == edit for _, edit in self._gains) or not (tried := self._tried(joined)):
                return
            if self._offer(joined, *tried):
                return

    def transpose(self, transposition: Transposition) -> None:
        if not transposition.saving:
            return
        mapping = transposition.mapping(self._problem.machine.tiles).tolist()
        raw = relabelled(self._recipe, self._problem.graph, mapping)
        if (tried := self._problem.tried(raw)) and self._has_room(tried[0]):
            change = f"transpose blocks of {transposition.block} tiles, {transposition.width} wide"
            recipes = tuple(each.as_json() for each in dict.fromkeys([tried[0].recipe, raw]))
            cost = self._to_beat - transposition.saving
            self._keep(tried[0], Candidate(recipes, cost, change, ((change,),)))

    def candidates(self) -> tuple[Candidate, ...]:
        return tuple(sorted(self._programs.values(), key=lambda each: (not each.fits, each.estimate)))

    def _tried(self, edit: Edit) -> tuple[Planned, int] | None:
        tried = self._problem.tried(self._recipe.edited(edit)) if edit and self.allows(edit) else None
        is_allowed = tried and self.allows(proposals.spelled_out(edit, self._incumbent, tried[0]))
        return tried if is_allowed else None

    def _offer(self, edit: Edit, planned: Planned, cost: int) -> bool:
        """Whether it becomes a candidate."""
        if cost >= self._to_beat or not self._has_room(planned):
            return False
        self._keep(planned, of_edit(self._incumbent, edit, planned, cost))
        self._gains.append((cost, edit))
        return True

    def _joined(self, checks_room: bool) -> Edit:
        """The best first, and then each that adds to the gain."""
        best = self._to_beat
        joined: Edit = {}
        for _, edit in sorted(self._gains, key=lambda gain: gain[0]):
            tried = None if edit.keys() & joined.keys() else self._tried(joined | edit)
            if tried and tried[1] < best and (not checks_room or self._has_room(tried[0])):
                best, joined = tried[1], joined | edit
        return joined

    def _has_room(self, planned: Planned) -> bool:
        """If the incumbent does not fit, it is enough to come nearer."""
        return self._problem.excess(planned) < self._excess or self._problem.fits(planned)

    def _keep(self, planned: Planned, candidate: Candidate) -> None:
        if known := self._programs.get(program := identity(planned)):
            self._programs[program] = known.merged(candidate)
        else:
            self._programs[program] = evolve(candidate, fits=self._problem.fits(planned))


def _alternatives(planned: Planned) -> Document:
    alternatives: Document = {}
    for path, made in sorted(planned.decisions.items()):
        if path[0] == "plans" and (made.others or made.leaner):
            alternatives.setdefault(path[1], {})[path[2]] = plain(made.others + made.leaner)
    return alternatives


def _inputs(planned: Planned) -> dict[str, str]:
    values = planned.mid.values
    return {name: f"{values[name].precision} {values[name].layout}" for name in sorted(planned.mid.inputs)}
