"""Prints what scikit-learn makes of some random predictions of classes.

Usage: make_class_scores.py > crates/hasten-report/tests/class_scores.json
"""

import json
import random

from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer


def for_each_class(expected, predicted):
    columns = metrics.precision_recall_fscore_support(expected, predicted, zero_division=0)
    names = ("precision", "recall", "f1", "support")
    scores = {name: column.tolist() for name, column in zip(names, columns, strict=True)}
    for average in ("micro", "macro"):
        scores[f"{average}_f1"] = metrics.f1_score(expected, predicted, average=average, zero_division=0)
    return scores | {"exact_match": metrics.accuracy_score(expected, predicted)}


def single_label(classes, expected, predicted):
    matrix = metrics.confusion_matrix(expected, predicted).tolist()
    case = {"classes": classes, "expected": expected, "predicted": predicted, "confusion_matrix": matrix}
    return case | for_each_class(expected, predicted)


def multi_label(classes, expected, predicted):
    binarizer = MultiLabelBinarizer(classes=range(classes))
    vectors = binarizer.fit_transform(expected), binarizer.fit_transform(predicted)
    matrix = metrics.multilabel_confusion_matrix(*vectors).tolist()
    case = {"classes": classes, "expected": expected, "predicted": predicted, "confusion_matrix": matrix}
    return case | for_each_class(*vectors)


def main() -> None:
    rng = random.Random(0)
    skewed = rng.choices(range(9), weights=[2**-index for index in range(9)], k=80)
    sets = [rng.sample(range(6), rng.randrange(4)) for _ in range(40)]
    cases = [
        # Class 1 is only predicted, 2 never occurs, and 4 is never predicted.
        single_label(6, [0, 0, 3, 4, 3], [0, 1, 3, 3, 0]),
        single_label(12, skewed, [label if rng.random() < 0.6 else rng.randrange(12) for label in skewed]),
        multi_label(4, [[], [0], [0, 2], []], [[], [0, 1], [0], [1]]),
        multi_label(3, [[], []], [[], []]),
        multi_label(7, sets, [each if rng.random() < 0.5 else rng.sample(range(6), 2) for each in sets]),
    ]
    print("[", ",\n".join(json.dumps(case) for case in cases), "]", sep="\n")


if __name__ == "__main__":
    main()
