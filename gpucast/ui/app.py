"""The calculator's page, on Gradio."""

import base64
from functools import cache
from importlib import resources
from typing import Any

import gradio as gr
from markupsafe import Markup
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from gpucast.errors import GpucastError
from gpucast.io.text import printable
from gpucast.models.architectures import architecture_names
from gpucast.schema import Keyword
from gpucast.ui.questions import CONFIG_FILE, PRICE_FILE, QUESTIONS, Form, Question, answer, gpu_names

LOOPBACK = "127.0.0.1"
_MOST_WAITING = 32
_CONTROL_WIDTH_PX = 150
_IMAGE_MODELS = ["resnet50", "convnext_base", "vit_base_patch16_224", "torchvision:mobilenet_v3_large"]


def serve(port: int) -> gr.Blocks:
    """Start the server in a thread, and return it. Only this machine can reach it."""
    page = build_page()
    theme = gr.themes.Default(primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["monospace"])
    try:
        page.launch(
            server_name=LOOPBACK,
            server_port=port,
            share=False,
            ssr_mode=False,
            mcp_server=False,
            enable_monitoring=False,
            max_file_size=1,
            footer_links=[],
            theme=theme.set(body_text_color_subdued="*neutral_600", block_info_text_color="*neutral_600"),
            css=(resources.files("gpucast.report") / "templates/decision.css").read_text("utf-8"),
            # Another site could otherwise point a name of its own at this machine, and read the answers.
            app_kwargs={"middleware": [Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK, "localhost"])]},
            quiet=True,
            prevent_thread_lock=True,
        )
    except OSError as error:
        raise GpucastError(f"Cannot listen on port {port}. Choose another with --port.") from error
    return page


def build_page() -> gr.Blocks:
    with gr.Blocks(title="gpucast", analytics_enabled=False) as page:
        gr.Markdown("# gpucast\nHow fast a model runs on GPUs that you don't have, whether it fits, and what it costs.")
        for question in QUESTIONS:
            with gr.Tab(question.title):
                _tab(page, question)
    return page.queue(max_size=_MOST_WAITING)


def _tab(page: gr.Blocks, question: Question) -> None:
    example = question.example
    names = _IMAGE_MODELS * (question.command == "sweep") + architecture_names()
    by_name = {each.name: each for each in question.keywords}
    with gr.Row():
        about = "Choose one, or type any name of timm or torchvision." if question.command == "sweep" else None
        model = gr.Dropdown(names, value=example.model, label="model", info=about, allow_custom_value=True)
        gpus = gr.Dropdown(gpu_names(), value=list(example.gpus), label="gpu", multiselect=True)
        about = f"These are made up, so type yours. The command reads them from {PRICE_FILE}."
        prices = gr.Textbox(example.prices, label="prices", info=about, lines=4)
    with gr.Row():
        controls = {name: _control(by_name[name], value) for name, value in example.values.items()}
    with gr.Accordion("Paste a config", open=False):
        about = f"A Hugging Face {CONFIG_FILE}, which takes the place of the model above."
        config = gr.Textbox(label="config", info=about, lines=6, max_lines=12)
    with gr.Accordion("More settings", open=False), gr.Row():
        controls |= {name: _control(keyword, None) for name, keyword in by_name.items() if name not in controls}
    button, result = gr.Button("Predict", variant="primary"), gr.HTML(min_height=120)

    def ask(progress: Any = gr.Progress(), *values: Any) -> str:  # noqa: B008 (Gradio finds it by this default)
        progress(0, "Capturing the model")
        model, config, gpus, prices, *others = values
        form = Form(model, config or "", gpus, prices or "", dict(zip(controls, others, strict=True)))
        return _html(question, form, lambda what, done, total: progress((done, total), what))

    # Tracing patches PyTorch for the whole process, so all questions share one queue and take turns.
    queued: dict[str, Any] = {"concurrency_id": "questions", "concurrency_limit": 1, "api_visibility": "private"}
    boxes = [each.submit for each in controls.values() if isinstance(each, gr.Textbox)]
    gr.on([button.click, *boxes], ask, [model, config, gpus, prices, *controls.values()], result, **queued)
    page.load(cache(lambda: _html(question, example)), None, result, **queued)


def _control(keyword: Keyword, value: Any) -> Any:
    shared = {"label": keyword.name, "info": keyword.help, "min_width": _CONTROL_WIDTH_PX}
    if keyword.kind is bool and keyword.default is not None:
        return gr.Checkbox(bool(value), **shared)
    if choices := ("on", "off") if keyword.kind is bool else keyword.choices:
        return gr.Dropdown([("default", ""), *choices], value=value or "", **shared)
    return gr.Textbox(value or "", placeholder=str(keyword.default or ""), max_lines=1, **shared)


def _html(question: Question, form: Form, *show: Any) -> str:
    try:
        part, page = answer(question, form, *show)
    except GpucastError as error:
        return Markup('<div class="decision"><p class="warning" role="alert">{}</p></div>').format(
            printable(str(error))
        )
    link = '<a download="gpucast.html" href="data:text/html;base64,{}">Save this answer as a page</a>'
    return part + link.format(base64.b64encode(page.encode()).decode())
