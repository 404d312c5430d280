"""Prints what sacrebleu makes of some awkward, model-written sentences.

Usage: make_scores.py > crates/hasten-report/tests/scores.json
"""

import json

import sacrebleu

# Each case is a corpus of outputs with their references.
CASES = {
    "identical": [("The ferry leaves at noon.", "The ferry leaves at noon.")],
    "punctuation": [
        ('"Wait," she said (twice); it\'s well-known!', 'She said: "wait" (twice), it\'s well known!'),
        ("a/b {c} [d] e_f ~g^ `h` @i #j $k %l *m+ =n? o|p\\q", "a / b {c} [d] e _ f ~ g ^ h @ i #j $k %l m+ =n? o|p"),
        ("Well... no.,yes ,. a..1 .5 end.", "Well . . . no , yes a . .1 . 5 end ."),
    ],
    "digits": [
        ("It cost 1,234.50 in 2019-2020, or 3.-4 a.1 7,", "It cost 1,234.50 in 2019 - 2020 , or 3. -4 a. 1 7 ,"),
        ("Rooms 1-2-3 and \u0663.\u0664 are -5.", "Rooms 1 - 2 - 3 and \u0663 . \u0664 are - 5 ."),
    ],
    "entities": [
        ("Salt &amp; oil &lt;b&gt; &quot;hot&quot; &amp;lt; &amp;quot; &nbsp;", 'Salt & oil <b> "hot" < &quot; now'),
        ("one <skipped> two thr<skipped>ee four five", "one two three four five"),
    ],
    "line breaks": [("a hyphen-\nated word\non two lines-\n", "a hyphenated word on two lines-")],
    "unicode spaces": [
        ("Oui\u00a0! Il\u202fest\u3000bien\x1cici\x85ce\tsoir\u2028", "Oui ! Il est bien ici ce soir"),
        ("no\u200bbreak in\ufeffthis one at all", "no break in this one at all"),
    ],
    "other scripts": [("Le café « crème » est prêt 🙂", "Le café « noir » est prêt 🙂"), ("猫が寝る。", "猫が走る。")],
    "letter case": [("THE Boat is in the bay", "the boat is in the bay")],
    "repeats": [("the the the the the the", "the cat and the hat")],
    "short output": [("we walked to the mill", "we walked to the mill and back before the rain")],
    "only words match": [("red green blue black white", "white black blue green red")],
    "one empty output": [("", "Nobody came."), ("The lamp is on the desk.", "The lamp is on a desk.")],
    "one empty reference": [("Nobody came.", ""), ("The lamp is on the desk.", "The lamp is on a desk.")],
    "empty outputs": [("", "Nobody came."), (" ", "Why not?")],
    "all empty": [("", "")],
    "no matches": [("aaa bbb ccc ddd", "www xxx yyy zzz")],
    "short sentences": [("Go!", "Go!"), ("Yes", "No"), ("Indeed so", "Ok")],
}


def main() -> None:
    lines = []
    for name, pairs in CASES.items():
        outputs, references = [output for output, _ in pairs], [reference for _, reference in pairs]
        bleu = sacrebleu.corpus_bleu(outputs, [references]).score
        chrf = sacrebleu.corpus_chrf(outputs, [references]).score
        case = {"name": name, "outputs": outputs, "references": references, "bleu": bleu, "chrf": chrf}
        lines.append(json.dumps(case))
    print("[", ",\n".join(lines), "]", sep="\n")


if __name__ == "__main__":
    main()
