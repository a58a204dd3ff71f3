import pytest

from jumar.errors import InputError, JumarError
from jumar.rewards.grader import GradingError
from jumar.rewards.judge import verdict

ROW = {"messages": [{"role": "user", "content": "Capital of France?"}], "ground_truth": "Paris"}


@pytest.mark.parametrize("reply", ["YES", "**Yes**.", "Yes, there is no difference.", "<think>No</think>Verdict: yes"])
def test_a_yes_is_one(reply):
    assert verdict(reply) == 1


@pytest.mark.parametrize("reply", ["no", "NO. The eyes differ.", "It says yes, but wrongly.\nNO"])
def test_a_no_is_zero(reply):
    assert verdict(reply) == 0


@pytest.mark.parametrize("reply", ["", "8/10", "YES or NO", "Yes.\nNO", "No doubt they agree", "<think>yes", "Notably"])
def test_anything_else_is_an_error(reply):
    with pytest.raises(JumarError, match="neither"):
        verdict(reply)


def test_an_endpoint_sees_question_response_and_reference_and_is_asked_again_when_busy(grade, serve):
    seen = []

    def answer(path, headers, body):
        seen.append((path, headers["Authorization"], body["model"]))
        if len(seen) == 1:
            return 429, {}
        prompt = body["messages"][0]["content"]
        agrees = "France" in prompt and prompt.count("Paris") == 2
        return 200, {"choices": [{"message": {"content": "YES" if agrees else "NO"}}]}

    judge = {"name": "judge", "model": "m", "url": serve(answer) + "/v1/", "api_key": "k"}
    assert grade(judge, [("Paris", ROW), ("{reference}", ROW)]) == [1, 0]
    assert seen == [("/v1/chat/completions", "Bearer k", "m")] * 3


def test_a_refusal_is_an_error_that_hides_the_key(grade, serve):
    url = serve(lambda path, headers, body: (401, {"error": f"bad {headers['Authorization']}"}))
    [error] = grade({"name": "judge", "model": "m", "url": url, "api_key": "sk-123"}, [("Paris", ROW)])
    assert isinstance(error, GradingError) and "401" in str(error) and "sk-123" not in str(error)


def test_a_local_model_with_a_prompt_of_ones_own(grade):
    def load(path):
        async def chat(messages):
            return {"m: {Polite?} hi": "Yes"}.get(f"{path}: {messages[0]['content']}", "Hmm")

        return chat

    judge = {"name": "judge", "model": "m", "prompt": "{Polite?} {response}"}
    right, unreadable = grade(judge, [("hi", {}), ("go", {})], load)
    assert right == 1 and isinstance(unreadable, GradingError)
    with pytest.raises(InputError, match="url"):
        grade(judge, [])
