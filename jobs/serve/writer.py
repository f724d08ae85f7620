"""Continues text with the model of jobs/gpt. `model.py` is a link to that job's."""

import torch
from model import GPT
from pydantic import BaseModel, Field

import outlast


class Prompt(BaseModel):
    prompt: str = Field(min_length=1, max_length=10_000)
    length: int = Field(default=100, ge=1, le=1000)
    """Bytes to write."""
    temperature: float = Field(default=0.6, ge=0, le=10)


class Writer:
    def __init__(self) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.model = GPT().to(self.device).eval()
        self.step = outlast.load_checkpoint(model=self.model)
        print(f"Loaded the model of step {self.step} onto {self.device}.")

    @torch.inference_mode()
    def __call__(self, requests: list[Prompt]) -> list[dict]:
        texts = [bytearray(request.prompt.encode()) for request in requests]
        for written in range(max(request.length for request in requests)):
            unfinished = [at for at, request in enumerate(requests) if written < request.length]
            temperatures = [requests[at].temperature for at in unfinished]
            following = self._next_bytes([texts[at] for at in unfinished], temperatures)
            for at, byte in zip(unfinished, following, strict=True):
                texts[at].append(byte)
        return [{"text": text.decode(errors="replace"), "step": self.step} for text in texts]

    def check_health(self) -> bool:
        with torch.inference_mode():
            return bool(self.model(torch.zeros(1, 1, dtype=torch.long, device=self.device)).isfinite().all())

    def _next_bytes(self, texts: list[bytearray], temperatures: list[float]) -> list[int]:
        windows = [torch.tensor(text[-self.model.context :]) for text in texts]
        # Attention is causal, so padding on the right changes nothing before it.
        tokens = torch.nn.utils.rnn.pad_sequence(windows, batch_first=True).to(self.device)
        logits = self.model(tokens)[range(len(windows)), [len(window) - 1 for window in windows]]
        scale = torch.tensor(temperatures, device=self.device).clamp(min=1e-6)[:, None]
        return torch.multinomial((logits / scale).softmax(dim=-1), 1).flatten().tolist()
