import json

import pytest

from jumar.errors import InputError
from jumar.rewards import choice, instructions


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        (r"A is out. \boxed{B}", 1),
        (r"\boxed{\text{(B) Paris}}", 1),
        ("The answer is **B**.", 0.5),
        ("Answer: Option B, as C is too small", 0.5),
        ("答案是B", 0.5),
        ("B. Paris", 0.5),
        ("b", 0.5),
        ("I compared them.\nB", 0.5),
        (r"The answer is B. \boxed{C}", 0),
        ("The answer is B or C.", 0),
        (r"\boxed{A, B}", 0),
        ("Because I can't tell.", 0),
        ("The answer is Berlin.", 0),
        ("B. Paris\nC. Rome", 0),
        ("", 0),
    ],
)
def test_choice(response, reward):
    assert choice.score(response, choice.read_truth("B"), unboxed=0.5) == reward


def test_choice_reads_letters_and_refuses_an_index():
    assert choice.read_truth("(C) 12 m") == choice.read_truth(r"\boxed{C}") == {"C"}
    assert choice.score(r"\boxed{C, A}", choice.read_truth("AC")) == 1
    assert choice.score("A good question.", choice.read_truth("A")) == 0
    with pytest.raises(InputError, match="letter"):
        choice.read_truth(2)


CONSTRAINTS = [
    ("verify_keywords", {"keyword_list": ["sun", "Moon"]}, "Sun and moon", "Sun alone"),
    ("validate_forbidden_words", {"forbidden_words": ["rain"]}, "Dry", "Rain"),
    ("verify_keyword_frequency", {"word": "go", "N": 2}, "Go on, go, good one", "go on"),
    ("verify_letter_frequency", {"letter": "a", "N": 2.0}, "A salad", "banana"),
    ("validate_response_language", {"language": "fr"}, "Je voudrais un café, s'il vous plaît.", "I would like tea."),
    ("validate_word_constraint", {"N": 4, "quantifier": "around"}, "a b c", "a b"),
    ("verify_sentence_constraint", {"N": 2, "quantifier": "at most"}, "Dr. Li won 2.5 m. Good!", "One. Two! Three?"),
    ("validate_frequency_capital_words", {"N": 2, "quantifier": "at least"}, "BIG RED Dog", "BIG Red Dog"),
    ("verify_paragraph_count", {"N": 2}, "a\n* * *\nb", "a\n* * *"),
    ("validate_paragraphs", {"N": 2, "first_word": "then", "i": 2}, "First\n\nThen more", "Then\n\nThence"),
    ("validate_sections", {"N": 2, "section_splitter": "Part"}, "## Part 1 a Part 2 b", "Part 1 a"),
    ("verify_postscript", {"postscript_marker": "P.S."}, "Hi\nP.S. bye", "Hi\nP.S."),
    ("validate_placeholders", {"N": 2}, "[name] at [place]", "[name] at []"),
    ("validate_highlighted_sections", {"N": 2}, "*a* and **b**", "**a** and b"),
    ("verify_bullet_points", {"N": 2}, "**List**\n* a\n- **b**\n---", "* a\n* b\n* c"),
    ("validate_title", {}, "<<Sea>> text", "<< >> text"),
    ("validate_choice", {"options": ["yes", "no"]}, "Yes, I know.", "yes and no"),
    ("validate_repeat_prompt", {"original_prompt": "Say hi."}, "Say hi. Hi!", "Hi! Say hi."),
    ("validate_end", {"end_phrase": "Bye."}, "Hi. Bye.\n", "Bye. Hi."),
    ("validate_two_responses", {}, "a******b", "a******a"),
    ("validate_json_format", {}, '```json\n{"a": 1}\n```', "{a: 1}"),
    ("validate_uppercase", {}, "LOUD 1", "123"),
    ("validate_lowercase", {}, "<think>Hm</think>quiet", "Quiet"),
    ("validate_quotation", {}, '"Hi"', '"'),
    ("validate_no_commas", {}, "None here", "One, here"),
]


@pytest.mark.parametrize(("name", "arguments", "kept", "broken"), CONSTRAINTS)
def test_each_constraint(name, arguments, kept, broken):
    truth = instructions.read_truth(json.dumps({"func_name": name, "unused": None, **arguments}))
    assert [instructions.score(text, truth) for text in (kept, broken, " ")] == [1, 0, 0]


def test_all_25_constraints_are_covered():
    assert sorted(name for name, *_ in CONSTRAINTS) == sorted(instructions.CHECKERS) and len(CONSTRAINTS) == 25


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        ("42", "func_name"),
        ({"func_name": "validate_titel"}, "Did you mean 'validate_title'"),
        ({"func_name": "validate_end"}, "end_phrase"),
        ({"func_name": "validate_word_constraint", "N": 3, "quantifier": "roughly"}, "at least"),
    ],
)
def test_a_constraint_that_cannot_be_checked_is_refused(truth, message):
    with pytest.raises(InputError, match=message):
        instructions.read_truth(truth)
