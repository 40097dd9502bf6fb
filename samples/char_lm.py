"""Train a character model on SRU or LSTM layers, and ship it to ONNX Runtime and TensorRT."""

import argparse
import statistics
import sys
import timeit
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor, nn

import trtrnn

LAYERS, HIDDEN = 2, 256
WINDOW, BATCH, STEPS = 64, 32, 800
MIN_CHARACTERS = 20 * WINDOW
# A lower temperature generates text with fewer mistakes and more repetition.
TEMPERATURE = 0.6


class CharModel(nn.Module):
    def __init__(self, alphabet_size: int, cell: str = "SRU") -> None:
        super().__init__()
        self.is_lstm = cell == "LSTM"
        self.embed = nn.Embedding(alphabet_size, 64)
        self.rnn = getattr(trtrnn.nn, cell)(64, HIDDEN, LAYERS, dropout=0.1)
        self.head = nn.Linear(HIDDEN, alphabet_size)

    def forward(self, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        # An LSTM's h and c are joined, so that the model has one state with either cell.
        hx = state.unflatten(0, (2, LAYERS)).unbind() if self.is_lstm else state
        h, last = self.rnn(self.embed(tokens), hx)
        return self.head(h), torch.cat(last) if self.is_lstm else last

    def blank_state(self, batch: int) -> Tensor:
        return self.head.weight.new_zeros(LAYERS * (2 if self.is_lstm else 1), batch, HIDDEN)


def read_text(path: Path | None) -> str:
    """Return the text of a file, or Python's own manual if there is no path."""
    if path is None:
        # The topics repeat paragraphs, which would leak the held-out text into training.
        return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    try:
        text = path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    if len(text) < MIN_CHARACTERS:
        sys.exit(f"{path} must have at least {MIN_CHARACTERS} characters, got {len(text)}.")
    return text


def tokenized(text: str) -> tuple[list[str], Tensor, Tensor]:
    """Return the alphabet, the tokens to train on, and those held out."""
    alphabet = sorted(set(text))
    index = {character: i for i, character in enumerate(alphabet)}
    tokens = torch.tensor([index[character] for character in text])
    held = min(len(tokens) // 10, 50_000)
    return alphabet, tokens[:-held], tokens[-held:]


def loss_on(model: CharModel, tokens: Tensor) -> Tensor:
    logits, _ = model(tokens[:-1], model.blank_state(tokens.shape[1]))
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:].flatten())


def train(model: CharModel, tokens: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, total_steps=steps)
    # Drawing holds the interpreter's lock, so a faster bar would slow the training.
    with Progress(refresh_per_second=2) as progress:
        task = progress.add_task("Training", total=steps)
        for _ in range(steps):
            starts = torch.randint(len(tokens) - WINDOW, (BATCH,))
            loss = loss_on(model, tokens[torch.arange(WINDOW + 1)[:, None] + starts])
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            progress.update(task, advance=1, description=f"Training, loss {loss.item():.2f}")
    model.eval()


def bigram_loss(training: Tensor, held_out: Tensor, alphabet_size: int) -> float:
    counts = torch.full((alphabet_size, alphabet_size), 0.1)
    counts.index_put_((training[:-1], training[1:]), torch.ones(()), accumulate=True)
    return -(counts / counts.sum(1, keepdim=True))[held_out[:-1], held_out[1:]].log().mean().item()


def report(name: str, runner: trtrnn.export.Runner, model: CharModel, tokens: Tensor) -> None:
    inputs = {"tokens": tokens.numpy(), "state": model.blank_state(1).numpy()}
    expected = model(tokens, model.blank_state(1))[0].numpy()
    difference = np.abs(runner.run(inputs)["logits"] - expected).max()
    seconds = statistics.median(timeit.repeat(lambda: runner.run(inputs), number=1, repeat=50))
    print(f"{name}: {seconds * 1e3:.2f} ms, differs from PyTorch by {difference:.1e}")


def generate(
    runner: trtrnn.export.Runner, blank: Tensor, prompt: list[int], length: int
) -> list[int]:
    """Sample `length` tokens after the prompt, feeding back one token and the state at a time."""
    random = np.random.default_rng(0)
    state, fed, tokens = blank.numpy(), prompt, list(prompt)
    for _ in range(length):
        outputs = runner.run({"tokens": np.array(fed)[:, None], "state": state})
        state, scores = outputs["next_state"], outputs["logits"][-1, 0] / TEMPERATURE
        # Adding Gumbel noise and taking the largest draws from the softmax.
        fed = [int(np.argmax(scores + random.gumbel(size=len(scores))))]
        tokens += fed
    return tokens


def export(
    model: CharModel, tokens: Tensor, path: Path, quantize: Literal["int8"] | None = None
) -> None:
    trtrnn.export.to_onnx(
        model,
        (tokens, model.blank_state(1)),
        path,
        input_names=["tokens", "state"],
        output_names=["logits", "next_state"],
        quantize=quantize,
    )


def report_int8(model: CharModel, held_out: Tensor, path: Path) -> None:
    export(model, held_out[:256], path, quantize="int8")
    runner = trtrnn.export.load(path)
    report("ONNX Runtime, int8 weights", runner, model, held_out[:256])
    outputs = runner.run({"tokens": held_out[:-1].numpy(), "state": model.blank_state(1).numpy()})
    loss = nn.functional.cross_entropy(torch.tensor(outputs["logits"][:, 0]), held_out[1:, 0])
    print(f"Held-out loss in int8: {loss:.4f}, in {path.stat().st_size:,} bytes")


@torch.no_grad()
def ship(model: CharModel, held_out: Tensor, alphabet: list[str], folder: Path) -> None:
    tokens = held_out[:256]
    onnx_path, engine_path = folder / "char_lm.onnx", folder / "char_lm.engine"
    export(model, tokens[:1], onnx_path)
    print(f"\nExported {onnx_path} from one character. Running it on {len(tokens)}:")
    native = trtrnn.export.load(onnx_path)
    report("ONNX Runtime, native kernel", native, model, tokens)
    report(
        "ONNX Runtime, stock session", trtrnn.export.load(onnx_path, native=False), model, tokens
    )
    report_int8(model, held_out, folder / "char_lm_int8.onnx")

    blank = model.blank_state(1)
    text = "".join(alphabet[i] for i in generate(native, blank, tokens[:20, 0].tolist(), 300))
    print(f"\nGenerated by streaming the state:\n{text}\n")

    shapes: dict[str, list[tuple[int, ...]]] = {
        "tokens": [(1, 1), (256, 1), (1024, 32)],
        "state": [(len(blank), batch, HIDDEN) for batch in (1, 1, 32)],
    }
    engine = trtrnn.export.build_engine(onnx_path, engine_path, shapes=shapes)
    print(f"Built {engine_path} with {engine.backend}: {len(engine.plugin_layers)} plugin layers.")
    try:
        report("TensorRT", trtrnn.export.load(engine_path), model, tokens)
    except trtrnn.export.NoGpuError as error:
        print(f"The engine was built and not run. {error}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own manual)")
    parser.add_argument("--steps", type=int, default=STEPS, help=f"(default: {STEPS})")
    parser.add_argument("--cell", choices=["SRU", "LSTM"], default="SRU")
    parser.add_argument("--output", type=Path, default=Path("build/char_lm"), help="a folder")
    options = parser.parse_args()
    if options.steps < 10:
        parser.error(f"--steps must be at least 10, got {options.steps}")

    alphabet, training, held_out = tokenized(read_text(options.text))
    torch.manual_seed(0)
    model = CharModel(len(alphabet), options.cell)
    train(model, training, options.steps)
    with torch.no_grad():
        loss = loss_on(model, held_out[:, None]).item()
    baseline = bigram_loss(training, held_out, len(alphabet))
    print(f"Held-out loss in nats a character: {options.cell} {loss:.4f}, bigram {baseline:.4f}")
    ship(model, held_out[:, None], alphabet, options.output)


if __name__ == "__main__":
    main()
