"""Everything that decides what a language model writes."""

import random
from dataclasses import asdict, dataclass, replace
from typing import Any

from optpipe.errors import InputError, first_line
from optpipe.loading import is_random
from optpipe.runs.media.inputs import Model, differing, fill
from optpipe.runs.request import Request

DEFAULT_NEW_TOKENS = 128
DEFAULT_PROMPT_TOKENS = 16
MAX_BATCH_TOKENS = 2**20  # run.json holds the prompts' tokens and the texts.


@dataclass(frozen=True)
class TextInputs:
    model: Model
    prompts: list[str] | None
    prompt_tokens: list[list[int]]
    """Unpadded, with the chat template. A template may hold the date, so replays start here."""
    batch: int
    max_new_tokens: int
    temperature: float
    """0 is greedy."""
    seed: int
    stop_tokens: list[int]
    seeds: list[int] | None = None
    """With `--inputs`, each row's own."""
    arguments: dict[str, Any] | None = None
    """Of `generate`, from `--arg`."""

    def only(self, row: int) -> "TextInputs":
        return replace(
            self,
            batch=1,
            prompts=self.prompts and [self.prompts[row]],
            prompt_tokens=[self.prompt_tokens[row]],
            seed=self.seeds[row] if self.seeds else self.seed,
            seeds=self.seeds and [self.seeds[row]],
        )

    def differences(self, other: "TextInputs") -> list[str]:
        names = ["batch", "max_new_tokens", "temperature", "stop_tokens", "prompts", "arguments"]
        names += ["seed", "seeds"] if self.temperature else []
        found = list(differing(asdict(self), asdict(other), names))
        if not found and self.prompt_tokens != other.prompt_tokens:
            found.append("the prompts' tokens: see --raw, --prompt-tokens and --seed")
        return [*found, *self.model.differences(other.model)]

    def caption(self, row: int) -> str:
        return self.prompts[row] if self.prompts else f"{len(self.prompt_tokens[row])} tokens"


def new_tokens(request: Request) -> int:
    return request.max_new_tokens or DEFAULT_NEW_TOKENS


def encode_prompts(request: Request, source: str, tokenizer: Any, config: Any) -> list[list[int]]:
    """The tokens of each row. What the model cannot take is refused."""
    if request.prompts:
        batch = request.batch or len(request.prompts)
        return fill(
            [checked_tokens(text, batch, request, tokenizer, config) for text in request.prompts],
            batch,
        )
    if not (request.prompt_tokens or is_random(source)):
        raise InputError("A language model needs a prompt. Add --prompt TEXT or --prompt-tokens N.")
    batch, length = request.batch or 1, request.prompt_tokens or DEFAULT_PROMPT_TOKENS
    _check_size(request, batch, length, config)
    draw = random.Random(request.seed)
    return [draw.choices(range(config.vocab_size), k=length) for _ in range(batch)]


def checked_tokens(
    prompt: str, batch: int, request: Request, tokenizer: Any, config: Any
) -> list[int]:
    tokens = encode(prompt, request.raw, tokenizer)
    _check_size(request, batch, len(tokens), config)
    if max(tokens) >= config.vocab_size:
        raise InputError("The model's tokenizer has tokens that the model lacks.")
    return tokens


def encode(prompt: str, raw: bool, tokenizer: Any) -> list[int]:
    if prompt.encode(errors="replace").decode() != prompt:
        raise InputError("A --prompt holds bytes that are not text. Pass it as UTF-8.")
    is_chat = bool(tokenizer.chat_template) and not raw
    if is_chat:
        try:
            prompt = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # A template raises what it likes.
            raise InputError(f"The chat template failed: {first_line(error)}. Try --raw.") from None
    if not (tokens := tokenizer.encode(prompt, add_special_tokens=not is_chat, verbose=False)):
        raise InputError("A prompt has no tokens. Give the model some text to continue.")
    return tokens


def _check_size(request: Request, batch: int, longest: int, config: Any) -> None:
    from optpipe.transforms.decode.causal import position_table_size  # It imports torch.

    length, context = longest + new_tokens(request), position_table_size(config) or 0
    room = context - longest + 1  # The last token is never read.
    if context > 0 and new_tokens(request) > room:
        lower = f", or use --max-new-tokens {room}" if room > 0 else ""
        raise InputError(
            f"A prompt of {longest:,} tokens and {new_tokens(request):,} new ones do not fit the "
            f"model's context of {context:,}. Shorten the prompt{lower}."
        )
    if batch * length > MAX_BATCH_TOKENS:
        raise InputError(
            f"A run holds at most {MAX_BATCH_TOKENS:,} tokens, not {batch} rows of {length:,}. "
            "Lower --batch or --max-new-tokens."
        )
