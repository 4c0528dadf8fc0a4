import pytest

from coppice.types import Prompt


@pytest.fixture
def ask():
    """Submits one reply to the environment named "e", and returns the future."""

    def submit(envs, reply, answer="58", question="How many are there?", columns=None, row=3):
        messages = [{"role": "user", "content": question}]
        prompt = Prompt("sums", row, messages, [], answer, columns or {}, "e")
        return envs.submit(prompt, [*messages, {"role": "assistant", "content": reply}])

    return submit
