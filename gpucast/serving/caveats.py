"""What a model cannot be asked to generate, and what a user should know about an answer."""

from gpucast.errors import GpucastError
from gpucast.generation import Generation
from gpucast.hardware.device import Device
from gpucast.serving.flow import Flow
from gpucast.serving.head import GenerationHead
from gpucast.serving.memory import GenerationMemory
from gpucast.serving.plan import requests_of_replica
from gpucast.serving.rank import Rank, ServedRank, TokenStep
from gpucast.workload import Workload

_NEAR_CAPACITY = 0.9


def check_lengths(name: str, step: TokenStep, generation: Generation) -> None:
    """A model that has learnt a vector for each position has none for a later one."""
    facts = step.facts
    if generation.max_context and generation.max_context < (needed := round(step.context(*generation.longest_lengths))):
        raise GpucastError(f"max_context is {generation.max_context:,}, and the longest request has {needed:,} tokens.")
    if facts.has_position_table and _positions(step, generation) > facts.positions:
        keywords = {"decoder": "prompt_tokens and output_tokens together", "nobody": "output_tokens"}
        raise GpucastError(
            f"{name} has {facts.positions:,} positions, and this needs {_positions(step, generation):,}. "
            f"Lower {keywords.get(facts.prompt, 'prompt_tokens or output_tokens')}."
        )


def _positions(step: TokenStep, generation: Generation) -> int:
    """The last token is never read."""
    prompt, output = generation.longest_lengths
    return round(max(step.context(prompt, output - 1), prompt * (step.facts.prompt != "nobody")))


def generation_warnings(
    head: GenerationHead,
    rank: Rank,
    device: Device,
    workload: Workload,
    generation: Generation,
    memory: GenerationMemory,
    flow: Flow,
) -> list[str]:
    return [
        *_about_room(requests_of_replica(generation, workload.batch), generation, memory, flow),
        *_about_model(rank, generation),
        *rank.warnings,
        *_about_measurements(head, device, workload, generation),
    ]


def _about_room(batch: int, generation: Generation, memory: GenerationMemory, flow: Flow) -> list[str]:
    if not memory.max_batch:
        return ["Not even one request fits. Take more or larger GPUs, narrower weights, or fewer tokens."]
    if not memory.fits:
        return [
            f"A batch of {batch:,} does not fit under transformers, which runs it all at once. "
            f"The largest that fits is {memory.max_batch:,}."
        ]
    if generation.request_rate and flow.capacity_per_s:
        return _about_rate(generation.request_rate, flow.capacity_per_s, generation)
    if flow.keeps_up:
        return []
    holder = "max_running allows" if flow.is_capped else "The cache has room for"
    room = f"{holder} {flow.running:,} of the {batch:,} requests{' on a replica' * (generation.replicas > 1)}"
    if generation.is_batch:
        return [
            f"{room}, so they run in {flow.waves:,} waves. "
            "The times to the first token and per token are those of the first wave, and the latency is that of all."
        ]
    return [f"{room}, so the others wait. That wait is part of the time to the first token."]


def _about_rate(rate: float, capacity: float, generation: Generation) -> list[str]:
    if rate >= capacity:
        queue = f"until all {generation.requests:,} are sent" if generation.requests else "without end"
        return [
            f"At most {capacity:,.3g} requests a second are sustained, so at {rate:g} the queue grows {queue}. "
            "Take more replicas; min finds the fewest."
        ]
    if rate > _NEAR_CAPACITY * capacity:
        return ["The rate is within a tenth of the capacity, where a small error makes a large one in the wait."]
    return []


def _about_model(rank: Rank, generation: Generation) -> list[str]:
    step, facts, warnings = rank.step, rank.step.facts, []
    if facts.prompt == "nobody":
        warnings.append(
            "Each request is one window of sound, of the model's own length, so prompt_tokens has no effect."
        )
    if facts.prompt != "encoder" and 0 < facts.positions < _positions(step, generation):
        refusal = " An engine rejects such a request unless its rotary positions are scaled." * generation.serves
        warnings.append(
            f"The context is longer than the {facts.positions:,} tokens that the model was made for.{refusal}"
        )
    if facts.experts_per_token or step.has_experts:
        warnings.append("Tokens are assumed to be routed at random. A router that favours some experts reads fewer.")
    if step.recurrent or facts.selected_tokens:
        kind = "recurrent layers" if step.recurrent else "an indexer"
        warnings.append(f"Few models with {kind} were measured, so their time rests mostly on the bytes and FLOPs.")
    if generation.images:
        warnings.append(
            f"Each image is taken at the model's own size, and adds {step.vision.tokens:,} tokens to the prompt. "
            "No generation was measured with images."
        )
    if isinstance(rank, ServedRank) and facts.prompt != "decoder":
        warnings.append("No encoder-decoder was measured under a serving engine, and not every engine runs one.")
    return warnings


def _about_measurements(head: GenerationHead, device: Device, workload: Workload, generation: Generation) -> list[str]:
    if head.is_calibrated(device, generation.engine):
        return []
    if not head.measured:
        return ["This checkpoint has seen no measured generation, so the engine's own costs are assumptions."]
    warnings = []
    if device.vendor == "AMD" and generation.engine not in head.measured.get(device.name, ()):
        warnings.append(f"No current {generation.engine} was measured on this GPU of AMD's, where engines differ more.")
    if workload.nodes > 1:
        warnings.append("No generation was measured across nodes, so the time of each collective there is assumed.")
    return warnings
