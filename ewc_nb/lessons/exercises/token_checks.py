"""The check of lesson 10's exercise: by what factor is the squared gradient of a mean over tokens too small?"""

from ewc_nb.lessons.exercises.marking import Answer, mark


def check_token_factor(answer: Answer) -> None:
    def right(b: int, T: int) -> int:
        return b * T**2

    mistakes: dict[str, Answer] = {
        "That compares with the Fisher of one token. A text has T tokens, and F adds them up.": lambda b, T: b * T,
        "That undoes the division. But the squared sum holds b texts, and F only one.": lambda b, T: (b * T) ** 2,
        "That is BATCHED's factor for a classifier. Here the loss is also divided by T.": lambda b, T: b,
        "The loss is also a mean over the b texts of a batch.": lambda b, T: T**2,
        "Check which of b and T is squared.": lambda b, T: b**2 * T,
        "That is the inverse. Divide F by the usual code's result.": lambda b, T: 1 / right(b, T),
    }
    mark(answer, [(8, 31), (3, 5), (64, 2)], right, mistakes)
