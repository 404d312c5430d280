use std::collections::HashMap;

use hasten_report::scores::{BleuTokenizer, accuracy, bleu, bleu_with, chrf, macro_f1, pearson};

/// From `tests/python/make_scores.py`.
#[derive(serde::Deserialize)]
struct Case {
    name: String,
    outputs: Vec<String>,
    references: Vec<String>,
    /// By the tokenizer's name.
    bleu: HashMap<String, f64>,
    chrf: f64,
}

#[track_caller]
fn assert_close(ours: f64, expected: f64, what: &str) {
    assert!((ours - expected).abs() < 1e-9, "{what}: {ours}, not {expected}");
}

#[test]
fn bleu_and_chrf_equal_sacrebleus() {
    for case in serde_json::from_str::<Vec<Case>>(include_str!("../scores.json")).unwrap() {
        let suited = match &*case.name {
            "chinese" => "zh",
            "japanese" | "korean" | "thai" => "char",
            _ => "13a",
        };
        assert_close(bleu(&case.outputs, &case.references), case.bleu[suited], &format!("BLEU of {}", case.name));
        for tokenizer in [BleuTokenizer::V13a, BleuTokenizer::Zh, BleuTokenizer::Char] {
            let ours = bleu_with(tokenizer, &case.outputs, &case.references);
            assert_close(ours, case.bleu[&tokenizer.to_string()], &format!("{tokenizer} BLEU of {}", case.name));
        }
        assert_close(chrf(&case.outputs, &case.references), case.chrf, &format!("chrF of {}", case.name));
    }
}

#[test]
fn the_script_of_the_references_chooses_bleus_tokenizer() {
    for (name, reference) in [
        ("zh", "请先安装 PyTorch 和 transformers。"),
        ("char", "東京都知事選挙の結果"),
        ("char", "배가 정오에 출발합니다."),
        ("char", "เรือจะออกตอนเที่ยง"),
        ("13a", "The sign on the gate says 北京 in red."),
        ("13a", "Паром уходит в полдень."),
        ("13a", ""),
    ] {
        assert_eq!(BleuTokenizer::for_references(&[reference.to_owned()]).to_string(), name, "{reference}");
    }
}

#[test]
fn f1_covers_classes_that_are_only_predicted_or_only_expected() {
    let (predicted, expected) = ([0, 0, 1, usize::MAX, 1], [0, 1, 1, 2, 1]);
    assert_close(accuracy(&predicted, &expected), 0.6, "accuracy");
    assert_close(macro_f1(&predicted, &expected), (2.0 / 3.0 + 0.8) / 4.0, "F1");
}

#[test]
fn pearson_needs_both_lists_to_vary() {
    assert_close(pearson(&[1.0, 2.0, 3.0], &[1.0, 3.0, 2.0]), 0.5, "partly related");
    assert_close(pearson(&[1.0, 2.0, 3.0], &[0.0, -2.0]), -1.0, "opposed");
    for undefined in [&[][..], &[1.0], &[0.1, 0.1, 0.1], &[1.0, f64::NAN, 2.0]] {
        assert!(pearson(undefined, &[1.0, 2.0, 4.0]).is_nan(), "{undefined:?}");
    }
}

#[test]
fn no_examples_score_zero() {
    for score in [bleu(&[], &[]), chrf(&[], &[]), accuracy(&[], &[]), macro_f1(&[], &[])] {
        assert_close(score, 0.0, "nothing");
    }
}
