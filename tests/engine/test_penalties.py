import random

import pytest
import torch
import transformers
from msgspec.structs import replace

from radixserve.engine.step import ALTERNATIVE
from radixserve.ops.base import Ops
from radixserve.scheduler.messages import Generate
from radixserve.scheduler.queue import Queue
from tests import checkpoints
from tests.engine.rigs import run, start

PROMPT = random.Random(0).choices(range(256), k=40)
SETTINGS = [
    {},
    {"repetition_penalty": 1.6},
    {"repetition_penalty": 0.7, "logit_bias": {PROMPT[0]: -1, 3: 2.5}},
    {"presence_penalty": 1.5},
    {"presence_penalty": 1, "frequency_penalty": -0.6},
    {"frequency_penalty": 0.4, "repetition_penalty": 1.2, "logit_bias": {9: 8, 10: 7.5, PROMPT[1]: 7}},
    {"min_tokens": 7, "stop_ids": [11, 12], "logit_bias": {11: 100}},
]


def processed(logits, request, output):
    """By transformers' own processors, and by OpenAI's formula for the two penalties that it lacks."""
    ids, r = torch.tensor([request.prompt + output]), request
    processors = [transformers.RepetitionPenaltyLogitsProcessor(float(r.repetition_penalty))]
    if r.logit_bias:
        biases = {(token,): float(bias) for token, bias in r.logit_bias.items()}
        processors.append(transformers.SequenceBiasLogitsProcessor(biases))
    if r.min_tokens:
        processors.append(
            transformers.MinNewTokensLengthLogitsProcessor(len(r.prompt), r.min_tokens, r.stop_ids)
        )
    counts = torch.tensor(output, dtype=torch.long).bincount(minlength=len(logits))
    logits = transformers.LogitsProcessorList(processors)(ids, logits[None])[0]
    return logits - counts * r.frequency_penalty - (counts > 0) * r.presence_penalty


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_tokens_are_transformers_and_log_probabilities_the_models_own(tiny, kernels):
    requests = [Generate(i, PROMPT, 40, top_logprobs=1, **fields) for i, fields in enumerate(SETTINGS)]
    answers = run(start(tiny(), kernels=kernels, dtype="float32"), *requests)
    assert len({tuple(answer.tokens) for answer in answers.values()}) == len(requests)
    assert (len(answers[6].tokens), answers[6].finish) == (8, "stop")
    model = checkpoints.random_model("llama3")
    for request in requests:
        answer = answers[request.id]
        with torch.no_grad():
            rows = model(torch.tensor([PROMPT + answer.tokens])).logits[0, len(PROMPT) - 1 : -1]
        for n, (logits, token, score) in enumerate(zip(rows, answer.tokens, answer.scores, strict=True)):
            assert token == processed(logits, request, answer.tokens[:n]).argmax()
            assert score.logprob == pytest.approx(logits.log_softmax(0)[token].item(), abs=1e-3)
            assert ALTERNATIVE.unpack_from(score.top)[0] == logits.argmax()


@pytest.mark.parametrize("overlap", [False, True])
def test_the_same_bits_alone_batched_preempted_and_resumed(tiny, monkeypatch, overlap):
    grammars = [None, "start: /([a-m]{1,3} [0-9]é){7}/"]
    settings = [fields | {"grammar": grammar} for fields in SETTINGS for grammar in grammars]
    requests = [
        Generate(
            i, PROMPT[: 10 + i], 45, seed=i, temperature=i % 3, top_logprobs=2, score_prompt=i == 5, **fields
        )
        for i, fields in enumerate(settings)
    ]
    alone = run(start(tiny(), max_running_requests=1, disable_radix_cache=True), *requests)

    preempted, put_back = set(), Queue.put_back
    monkeypatch.setattr(Queue, "put_back", lambda queue, r: (preempted.add(r.spec.id), put_back(queue, r)))
    monkeypatch.setattr(Ops, "asynchronous", overlap)
    monkeypatch.setattr(Ops, "logit_rows", 3)
    monkeypatch.setattr("radixserve.ops.host.usable_cores", lambda: 4)  # so that masks get two threads
    tight = start(tiny(), max_total_tokens=150, chunked_prefill_size=16, threads=2)
    assert run(tight, *requests) == alone and len(preempted) > 2

    resumed = run(tight, *(replace(request, output=alone[request.id].tokens[:5]) for request in requests))
    assert resumed == {i: replace(a, tokens=a.tokens[5:], scores=a.scores[5:]) for i, a in alone.items()}
