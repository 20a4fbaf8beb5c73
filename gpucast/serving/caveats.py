"""What a model cannot be asked to generate, and what a user should know about an answer."""

from gpucast.errors import GpucastError
from gpucast.generation import Generation
from gpucast.hardware.device import Device
from gpucast.serving.head import GenerationHead
from gpucast.serving.memory import GenerationMemory
from gpucast.serving.plan import EngineSteps
from gpucast.serving.rank import Rank, ServedRank, TokenStep
from gpucast.workload import Workload


def check_lengths(name: str, step: TokenStep, generation: Generation) -> None:
    """A model that has learnt a vector for each position has none for a later one."""
    facts = step.facts
    if facts.has_position_table and _positions(step, generation) > facts.positions:
        keywords = {"decoder": "prompt_tokens and output_tokens together", "nobody": "output_tokens"}
        raise GpucastError(
            f"{name} has {facts.positions:,} positions, and this needs {_positions(step, generation):,}. "
            f"Lower {keywords.get(facts.prompt, 'prompt_tokens or output_tokens')}."
        )


def _positions(step: TokenStep, generation: Generation) -> int:
    """The last token is never read."""
    context = step.context(generation.prompt_tokens, generation.output_tokens - 1)
    return round(max(context, step.prompt_tokens(generation)))


def generation_warnings(
    head: GenerationHead,
    rank: Rank,
    device: Device,
    workload: Workload,
    generation: Generation,
    memory: GenerationMemory,
    plan: EngineSteps,
) -> list[str]:
    return [
        *_about_room(workload.batch, generation, memory, plan),
        *_about_model(rank, generation),
        *rank.warnings,
        *_about_measurements(head, device, generation),
    ]


def _about_room(batch: int, generation: Generation, memory: GenerationMemory, plan: EngineSteps) -> list[str]:
    if not memory.max_batch:
        return ["Not even one request fits. Take more or larger GPUs, narrower weights, or fewer tokens."]
    if not memory.fits:
        return [
            f"A batch of {batch:,} does not fit under transformers, which runs it all at once. "
            f"The largest that fits is {memory.max_batch:,}."
        ]
    if plan.waves > 1:
        return [
            f"The cache has room for {plan.running:,} of the {batch:,} requests, so they run in {plan.waves:,} waves. "
            "The times to the first token and per token are those of the first wave, and the latency is that of all."
        ]
    if plan.waiting:
        return [
            f"The cache has room for {plan.running:,} of the {batch:,} requests, so the others wait. "
            "That wait is part of the time to the first token."
        ]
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
        warnings.append(
            f"No generation was measured with {kind}, whose time is derived from the bytes and FLOPs alone."
        )
    if isinstance(rank, ServedRank) and facts.prompt != "decoder":
        warnings.append("No encoder-decoder was measured under a serving engine, and not every engine runs one.")
    return warnings


def _about_measurements(head: GenerationHead, device: Device, generation: Generation) -> list[str]:
    if head.is_calibrated(device, generation.engine):
        return []
    if not head.measured:
        return ["This checkpoint has seen no measured generation, so the engine's own costs are assumptions."]
    if device.vendor == "AMD":
        return ["No current engine was measured on AMD's GPUs. It is taken to do as well as on NVIDIA's."]
    return []
