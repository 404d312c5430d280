use hasten_report::scores::{accuracy, bleu, chrf, macro_f1, pearson};

/// From `tests/python/make_scores.py`.
#[derive(serde::Deserialize)]
struct Case {
    name: String,
    outputs: Vec<String>,
    references: Vec<String>,
    bleu: f64,
    chrf: f64,
}

#[track_caller]
fn assert_close(ours: f64, expected: f64, what: &str) {
    assert!((ours - expected).abs() < 1e-9, "{what}: {ours}, not {expected}");
}

#[test]
fn bleu_and_chrf_equal_sacrebleus() {
    for case in serde_json::from_str::<Vec<Case>>(include_str!("../scores.json")).unwrap() {
        assert_close(bleu(&case.outputs, &case.references), case.bleu, &format!("BLEU of {}", case.name));
        assert_close(chrf(&case.outputs, &case.references), case.chrf, &format!("chrF of {}", case.name));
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
