"""Run a plan: measure each case that the journal lacks, and append its row."""

import hashlib
from collections import Counter, deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, fields, replace

from gpucast.dataset.families import split_keys
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.rows import to_row
from gpucast.errors import GpucastError
from gpucast.graph.backend import check_attention_library
from gpucast.hardware.catalogue import find_device, known_device
from gpucast.hardware.device import Device
from gpucast.hardware.links import find_link, find_network
from gpucast.profiling import processor
from gpucast.profiling.bench import Bench
from gpucast.profiling.case import Case, CaseResult
from gpucast.profiling.journal import Journal
from gpucast.profiling.plan import CrawlPlan
from gpucast.profiling.target import Inventory, Target
from gpucast.profiling.worker import OutOfTime
from gpucast.workload import Timing

_MEASURED = {one.name for one in fields(Measurement)}


@dataclass(kw_only=True, slots=True)
class Tally:
    """How far a crawl is. Its total grows as a cluster shows more kinds of device."""

    total: int = 0
    resumed: int = 0  # cases that the journal already held
    statuses: Counter[str] = field(default_factory=Counter)  # of the cases measured in this run
    unstable: int = 0
    warnings: list[str] = field(default_factory=list)

    @property
    def done(self) -> int:
        return self.resumed + self.statuses.total()

    @property
    def left(self) -> int:
        return self.total - self.done


class Crawl:
    """The cases still to do on each kind of device, and the way from an outcome to the journal."""

    def __init__(
        self, plan: CrawlPlan, journal: Journal, on_row: Callable[[Tally, Case, CaseResult], None], retry: bool = False
    ) -> None:
        self.plan = plan
        self.tally = Tally()
        self._journal = journal
        self._on_row = on_row
        self._retry = retry
        self._spec = find_device(plan.gpu) if plan.gpu else None
        self._devices: dict[str, Device] = {}  # these two by the name in the inventory
        self._waiting: dict[str, deque[Case]] = {}

    @property
    def target(self) -> Target:
        """The plan's target. A spec file says whether that is a CPU, and with how many threads."""
        target, spec = self.plan.target, self._spec
        if spec is None:
            return target
        kind = "cpu" if spec.is_cpu else "cuda"
        if target.kind not in ("auto", kind):
            raise GpucastError(f"{spec.name} is {'a' if spec.is_cpu else 'no'} CPU, but the device is {target.kind}.")
        if spec.is_cpu and target.threads not in (None, spec.sm_count):
            raise GpucastError(f"{spec.name} describes {spec.sm_count} cores, but threads is {target.threads}.")
        return replace(target, kind=kind, threads=spec.sm_count if spec.is_cpu else None)

    def waiting(self, found: Inventory, describe: Callable[[Inventory], Device]) -> deque[Case]:
        """The queue of cases for devices like `found`, which all their benches share."""
        if found.name not in self._waiting:
            if found.target.kind == "cpu" and any(case.processes < case.workload.gpus for case in self.plan.cases):
                raise GpucastError("The strategy dp needs GPUs. On the CPU, use ddp or fsdp.")
            self._check_label(found)
            earlier = self._journal.measurements
            # A resumed crawl keeps the figures that it began with.
            resumed = (one.device for one in earlier if one.device.name == found.name)
            device = self._devices[found.name] = self._spec or next(resumed, None) or describe(found)
            for link, network in {(case.workload.link, case.workload.network) for case in self.plan.cases}:
                _check_links(link, network, device)
            for attention in {case.recipe.attention for case in self.plan.cases}:
                check_attention_library(attention, device)
            done = {
                Case(one.recipe, one.workload, one.generation and replace(one.generation, engine_version=""))
                for one in earlier
                if one.device.name == device.name and (one.status == "ok" or not self._retry)
            }
            queue = self._waiting[found.name] = deque(case for case in self.plan.cases if case not in done)
            self.tally.total += len(self.plan.cases)
            self.tally.resumed += len(self.plan.cases) - len(queue)
        return self._waiting[found.name]

    def _check_label(self, found: Inventory) -> None:
        if self._spec and self._devices:
            kinds = " and ".join([*self._devices, found.name])
            raise GpucastError(f"{self.plan.gpu} cannot describe both {kinds}. Leave out --gpu.")
        known = known_device(found.name)
        if self._spec and self._spec.name not in (found.name, known and known.name):
            self.tally.warnings.append(f"The rows say {self._spec.name}, as asked. The machine reports {found.name}.")

    def record(self, found: Inventory, case: Case, outcome: CaseResult) -> None:
        architecture, family = split_keys(case.recipe)
        results = {key: value for key, value in asdict(outcome).items() if value is not None}
        engine_version = found.environment.get("transformers", "")
        measurement = Measurement(
            source=self.plan.source,
            system=hashlib.sha256(repr(sorted(found.environment.items())).encode()).hexdigest()[:12],
            recipe=case.recipe,
            workload=case.workload,
            device=self._devices[found.name],
            timing=Timing(torch_version=found.environment["torch"].partition("+")[0], grad_scaler=case.has_grad_scaler),
            generation=case.generation and replace(case.generation, engine_version=engine_version),
            architecture=architecture,
            family=family,
            environment=tuple(sorted(found.environment.items())),
            **{key: value for key, value in results.items() if key in _MEASURED},
        )
        self._journal.append(to_row(measurement) | results)
        self.tally.statuses[outcome.status] += 1
        self.tally.unstable += outcome.stable is False
        self._on_row(self.tally, case, outcome)


def _check_links(link: str | None, network: str | None, device: Device) -> None:
    """Refuse an unknown link or network. They are only recorded, but a wrong name would make the rows useless."""
    if link:
        find_link(link, device)
    if network:
        find_network(network)


def crawl_locally(crawl: Crawl) -> None:
    """Measure the cases on this machine, in their order, until they are done or the plan's deadline has passed."""
    most_gpus = max(case.workload.gpus for case in crawl.plan.cases)
    with closing(Bench(crawl.target, crawl.plan.deadline_s)) as bench:
        found = bench.take_inventory(most_gpus)
        cores = len(processor.usable_cores())
        if found.target.threads and found.target.threads * most_gpus > cores:
            crawl.tally.warnings.append(
                f"{most_gpus} ranks of {found.target.threads} threads shared {cores} cores, so they slowed each other."
            )
        cases = crawl.waiting(found, bench.describe_device)
        with suppress(OutOfTime):
            for case in cases:
                crawl.record(found, case, bench.measure(case, crawl.plan.limits))
