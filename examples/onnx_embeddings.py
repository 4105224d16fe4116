"""Sentence embeddings from all-MiniLM-L6-v2: token ids in as tensors, embeddings out as tensors.

Needs onnxruntime, huggingface_hub and tokenizers. The first run downloads the model (90 MB).
"""

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import torchops

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat sleeps on the sofa.",
    "The kitten is having a nap on the couch.",
    "Interest rates rose again in March.",
]


def download() -> tuple[str, str]:
    """The paths of the model and its tokenizer."""
    return (
        hf_hub_download(REPOSITORY, "onnx/model.onnx"),
        hf_hub_download(REPOSITORY, "tokenizer.json"),
    )


def tokenize(path: str, sentences: list[str]) -> dict[str, torch.Tensor]:
    tokenizer = Tokenizer.from_file(path)
    if hasattr(tokenizer, "compile"):  # a step that tokenizers 1.0 added
        tokenizer = tokenizer.compile()
    encodings = [tokenizer.encode(sentence) for sentence in sentences]
    rows = [torch.tensor(each.ids)[torch.tensor(each.attention_mask) == 1] for each in encodings]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "token_type_ids": torch.zeros_like(ids),
    }


def main() -> torch.Tensor:
    """Returns the cosine similarity of each pair of sentences."""
    model, tokenizer = download()
    feeds = tokenize(tokenizer, SENTENCES)

    session = torchops.ort.Session(model, strict=True)  # strict: no input is copied
    tokens = session(**feeds)["last_hidden_state"]

    plain = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    (expected,) = plain.run(None, {name: x.numpy() for name, x in feeds.items()})
    assert torch.equal(tokens, torch.from_numpy(expected))

    total = (tokens * feeds["attention_mask"].unsqueeze(-1)).sum(1)
    embeddings = torch.nn.functional.normalize(total, dim=1)
    similarity = embeddings @ embeddings.T
    for sentence, score in zip(SENTENCES, similarity[0], strict=True):
        print(f"{score:5.2f}  {sentence}")
    return similarity


if __name__ == "__main__":
    main()
