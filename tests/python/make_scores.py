"""Prints what sacrebleu makes of some awkward, model-written sentences.

Usage: make_scores.py > crates/hasten-report/tests/scores.json
"""

import json

import sacrebleu

TOKENIZERS = ("13a", "zh", "char")
# The first and last character of each range that the `zh` tokenizer sets apart, and their neighbours.
BOUNDS = "2001 2a6d 2e80 2fdf 2ff0 303f 3100 312f 31a0 31ef 3200 4db5 4e00 9fbb f900 fa2d fa30 fa6a fa70 fad9 fe10 fe1f"
BOUNDS += " fe30 fe4f ff00 ffef 20000 2f800"
EDGES = "a".join(chr(int(bound, 16) + offset) for bound in BOUNDS.split() for offset in (-1, 0, 1))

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
    "chinese": [
        ("渡轮中午十二点出发。", "渡轮在中午出发。"),
        (" .5 他说“好”…用GPT-4花了3.5元&amp;1-2天—共5.", ". 5 他说“行”…用GPT-4花了3.5元&1 - 2天—共5 ."),
    ],
    "edges of the chinese ranges": [(EDGES, EDGES.replace("a", "b", 9))],
    "japanese": [("猫がソファの上で寝ている。", "猫はソファで寝ています。")],
    "korean": [("배는 정오에 떠납니다.", "배가 정오에 출발합니다.")],
    "thai": [("เรือออกตอนเที่ยงวัน", "เรือจะออกตอนเที่ยง")],
}


def main() -> None:
    lines = []
    for name, pairs in CASES.items():
        outputs, references = [output for output, _ in pairs], [reference for _, reference in pairs]
        bleu = {each: sacrebleu.corpus_bleu(outputs, [references], tokenize=each).score for each in TOKENIZERS}
        chrf = sacrebleu.corpus_chrf(outputs, [references]).score
        case = {"name": name, "outputs": outputs, "references": references, "bleu": bleu, "chrf": chrf}
        lines.append(json.dumps(case))
    print("[", ",\n".join(lines), "]", sep="\n")


if __name__ == "__main__":
    main()
