"""Models that public measurements use and no library builds by name.

Each has its original's layers and shapes, and those with a loss of their own return it. The largest are built without
weights, since they are only captured.
"""

import itertools

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

Built = tuple[nn.Module, tuple[Tensor, ...]]

_BATCH = 2


def unet() -> Built:
    """The U-Net of Ronneberger et al. (2015), with padding and batch norm, for 21 classes at 256 pixels."""
    return _UNet(classes=21), (torch.rand(_BATCH, 3, 256, 256), _labels(256, 256))


def ssd300() -> Built:
    """NVIDIA's SSD for COCO: ResNet-50 through its third stage, five more blocks, and heads for 8,732 boxes."""
    return _Ssd(classes=81), (torch.rand(_BATCH, 3, 300, 300), torch.rand(_BATCH, 4, 8732), _labels(8732))


def waveglow() -> Built:
    """WaveGlow (Prenger et al., 2019) with 512 channels, on 8,000 samples of audio and their 32 frames of mel."""
    with torch.device("meta"):
        model = _WaveGlow(channels=512)
    return model, (torch.rand(_BATCH, 80, 32), torch.rand(_BATCH, 8000))


def transformer_xl(layers: int, width: int, heads: int, tokens: int, attention_dropout: float) -> Built:
    """Transformer-XL (Dai et al., 2019) on WikiText-103, with a full softmax and a memory as long as its input."""
    with torch.device("meta"):
        model = _TransformerXl(267_735, layers, width, heads, attention_dropout)
    return model, (_labels(tokens), _labels(tokens), torch.zeros(_BATCH, layers, tokens, width))


def stable_diffusion_2() -> Built:
    """The fine-tuning of Stable Diffusion 2 at 512 pixels. Its frozen encoders are in bfloat16."""
    with torch.device("meta"):
        model = _StableDiffusion2()
    return model, (torch.rand(_BATCH, 3, 512, 512), _labels(77), _labels())


def _labels(*shape: int) -> Tensor:
    return torch.zeros(_BATCH, *shape, dtype=torch.long)


def _conv_block(inputs: int, outputs: int, kernel: int, stride: int = 1, padding: int = 0) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class _UNet(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()

        def level(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(_conv_block(inputs, outputs, 3, 1, 1), _conv_block(outputs, outputs, 3, 1, 1))

        widths = (64, 128, 256, 512, 1024)
        self.first = level(3, widths[0])
        self.down = nn.ModuleList(level(*pair) for pair in itertools.pairwise(widths))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in itertools.pairwise(widths[::-1]))
        self.up = nn.ModuleList(level(*pair) for pair in itertools.pairwise(widths[::-1]))
        self.last = nn.Conv2d(widths[0], classes, 1)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x, skips = self.first(images), []
        for down in self.down:
            skips.append(x)
            x = down(F.max_pool2d(x, 2))
        for enlarge, up in zip(self.enlarge, self.up, strict=True):
            x = up(torch.cat([skips.pop(), enlarge(x)], 1))
        return F.cross_entropy(self.last(x), labels)


class _Ssd(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        resnet = torchvision.models.resnet50()
        resnet.layer3[0].conv2.stride = resnet.layer3[0].downsample[0].stride = (1, 1)
        widths, middles, boxes = (1024, 512, 512, 256, 256, 256), (256, 256, 128, 128, 128), (4, 6, 6, 6, 4, 4)
        self.stages = nn.ModuleList([nn.Sequential(*list(resnet.children())[:7])])
        for number, ((inputs, outputs), middle) in enumerate(zip(itertools.pairwise(widths), middles, strict=True)):
            stride, padding = (2, 1) if number < 3 else (1, 0)
            self.stages.append(
                nn.Sequential(_conv_block(inputs, middle, 1), _conv_block(middle, outputs, 3, stride, padding))
            )
        self.places, self.classes = (
            nn.ModuleList(
                nn.Conv2d(width, count * each, 3, padding=1) for width, count in zip(widths, boxes, strict=True)
            )
            for each in (4, classes)
        )

    def forward(self, x: Tensor, true_places: Tensor, labels: Tensor) -> Tensor:
        places, scores = [], []
        for stage, place, score in zip(self.stages, self.places, self.classes, strict=True):
            x = stage(x)
            places.append(place(x).reshape(len(x), 4, -1))
            scores.append(score(x).reshape(len(x), -1, places[-1].shape[2]))
        matched = labels > 0
        misplaced = F.smooth_l1_loss(torch.cat(places, 2).float(), true_places, reduction="none").sum(1)
        misnamed = F.cross_entropy(torch.cat(scores, 2).float(), labels, reduction="none")
        # Of the background boxes only the worst count, three for each matched one.
        rank = misnamed.masked_fill(matched, 0).argsort(1, descending=True).argsort(1)
        counted = matched | (rank < 3 * matched.sum(1, keepdim=True))
        return (misplaced * matched + misnamed * counted).mean()


class _Coupling(nn.Module):
    """One flow of WaveGlow. Gated, dilated convolutions of half the channels scale and shift the other half."""

    def __init__(self, width: int, conditions: int, channels: int, layers: int = 8) -> None:
        super().__init__()

        def conv(inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> nn.Module:
            return weight_norm(nn.Conv1d(inputs, outputs, kernel, padding=kernel // 2 * dilation, dilation=dilation))

        self.mix = nn.Conv1d(width, width, 1, bias=False)
        self.first, self.last = conv(width // 2, channels), nn.Conv1d(channels, width, 1)
        self.dilated = nn.ModuleList(conv(channels, 2 * channels, 3, 2**depth) for depth in range(layers))
        self.conditions = nn.ModuleList(conv(conditions, 2 * channels) for _ in range(layers))
        self.outputs = nn.ModuleList(conv(channels, channels * (1 + (depth < layers - 1))) for depth in range(layers))

    def forward(self, audio: Tensor, mel: Tensor) -> tuple[Tensor, Tensor]:
        kept, changed = self.mix(audio).chunk(2, 1)
        x, skips = self.first(kept), []
        for dilated, condition, output in zip(self.dilated, self.conditions, self.outputs, strict=True):
            # The original takes slices, whose gradients cost more than those of a split.
            both, half = dilated(x) + condition(mel), x.shape[1]
            both = output(both[:, :half].tanh() * both[:, half:].sigmoid())
            is_last = both.shape[1] == half
            x, skip = (x, both) if is_last else (x + both[:, :half], both[:, half:])
            skips.append(skip)
        shift, log_scale = self.last(sum(skips[1:], skips[0])).chunk(2, 1)
        return torch.cat([kept, log_scale.exp() * changed + shift], 1), log_scale.sum()


class _WaveGlow(nn.Module):
    def __init__(self, channels: int, mels: int = 80, group: int = 8) -> None:
        super().__init__()
        self.group, self.upsample = group, nn.ConvTranspose1d(mels, mels, 1024, stride=256)
        # Two channels leave after every four flows.
        self.widths = [group - 2 * (number // 4) for number in range(12)]
        self.flows = nn.ModuleList(_Coupling(width, mels * group, channels) for width in self.widths)

    def forward(self, mel: Tensor, audio: Tensor) -> Tensor:
        mel = self.upsample(mel)[:, :, : audio.shape[1]].unflatten(2, (-1, self.group)).transpose(2, 3).flatten(1, 2)
        audio, terms = audio.unflatten(1, (-1, self.group)).transpose(1, 2), []
        for width, flow in zip(self.widths, self.flows, strict=True):
            if audio.shape[1] > width:
                terms.append(audio[:, :-width].square().sum())
            audio, log_scale = flow(audio[:, -width:], mel)
            terms.append(-log_scale)
        return sum(terms, audio.square().sum())


class _RelativeBlock(nn.Module):
    """One layer of Transformer-XL. Its attention is explicit, with a second score for each relative position."""

    def __init__(self, width: int, heads: int, attention_dropout: float) -> None:
        super().__init__()
        self.heads, self.attention_dropout = heads, nn.Dropout(attention_dropout)
        self.qkv, self.position = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.out = nn.Sequential(nn.Linear(width, width, bias=False), nn.Dropout(0.1))
        widen, narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.feed_forward = nn.Sequential(widen, nn.ReLU(inplace=True), nn.Dropout(0.1), narrow, nn.Dropout(0.1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: Tensor, memory: Tensor, positions: Tensor, biases: Tensor, mask: Tensor) -> Tensor:
        query, key, value = self.qkv(torch.cat([memory, x], 1)).unflatten(2, (3, self.heads, -1)).unbind(2)
        query, positions = query[:, -x.shape[1] :], self.position(positions).unflatten(1, (self.heads, -1))
        by_content = torch.einsum("bqhd,bkhd->bhqk", query + biases[0], key)
        by_position = torch.einsum("bqhd,khd->bhqk", query + biases[1], positions)
        # Reading padded rows at their old length moves each one place further, which makes the positions relative.
        by_position = F.pad(by_position, (1, 0)).flatten(2)[:, :, x.shape[1] :].view_as(by_content)
        scores = ((by_content + by_position) * query.shape[3] ** -0.5).masked_fill_(mask, -torch.inf)
        attended = torch.einsum("bhqk,bkhd->bqhd", self.attention_dropout(scores.softmax(3)), value)
        x = self.norms[0](x + self.out(attended.flatten(2)))
        return self.norms[1](x + self.feed_forward(x))


class _TransformerXl(nn.Module):
    def __init__(self, words: int, layers: int, width: int, heads: int, attention_dropout: float) -> None:
        super().__init__()
        self.embedding, self.word_bias = nn.Embedding(words, width), nn.Parameter(torch.zeros(words))
        self.biases = nn.Parameter(torch.zeros(2, heads, width // heads))
        self.blocks = nn.ModuleList(_RelativeBlock(width, heads, attention_dropout) for _ in range(layers))

    def forward(self, tokens: Tensor, targets: Tensor, memories: Tensor) -> Tensor:
        x, length = self.embedding(tokens), tokens.shape[1]
        positions = x.new_zeros(2 * length, x.shape[2])
        mask = x.new_ones(length, 2 * length, dtype=torch.bool).triu(length + 1)
        for block, memory in zip(self.blocks, memories.unbind(1), strict=True):
            x = block(x, memory, positions, self.biases, mask)
        logits = F.linear(x.flatten(0, 1), self.embedding.weight, self.word_bias)
        return -logits.log_softmax(1).gather(1, targets.reshape(-1, 1)).float().mean()


class _StableDiffusion2(nn.Module):
    def __init__(self) -> None:
        import diffusers
        import transformers

        super().__init__()
        text = transformers.CLIPTextConfig(
            hidden_size=1024, intermediate_size=4096, num_hidden_layers=23, num_attention_heads=16, hidden_act="gelu"
        )
        self.text_encoder = transformers.CLIPTextModel(text).requires_grad_(False).bfloat16()
        self.vae = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
        )
        self.vae.requires_grad_(False).bfloat16()
        self.unet = diffusers.UNet2DConditionModel(
            attention_head_dim=(5, 10, 20, 20), cross_attention_dim=1024, use_linear_projection=True
        )

    def forward(self, images: Tensor, tokens: Tensor, timesteps: Tensor) -> Tensor:
        # Only the UNet runs under autocast.
        with torch.autocast("cuda", enabled=False):
            latents, text = self.vae.encode(images.bfloat16()).latent_dist.sample(), self.text_encoder(tokens)[0]
        noise = torch.randn_like(latents)
        return F.mse_loss(self.unet(latents + noise, timesteps, text).sample.float(), noise.float())
